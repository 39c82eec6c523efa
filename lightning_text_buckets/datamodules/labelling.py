"""The parts of preparation that belong to classification: labels, classes and the held-out rows."""

import warnings
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lightning_text_buckets.corpus import Column, CorpusError, Wanted
from lightning_text_buckets.corpus.labels import (
    RowLabels,
    Task,
    class_numbers,
    infer_classes,
    read_labels,
    read_scores,
)
from lightning_text_buckets.datamodules.preparation import Preparation, Stage
from lightning_text_buckets.datamodules.source import Rows, Source
from lightning_text_buckets.datamodules.store import Sink
from lightning_text_buckets.loading.examples import Array, Examples
from lightning_text_buckets.loading.selection import frozen_generator
from lightning_text_buckets.tokens import Entry, Writer
from lightning_text_buckets.tokens.ragged import spans


@dataclass(frozen=True)
class LabelOptions:
    text: tuple[Column, ...]
    label: Column
    task: Task
    classes: list[str] | None
    separator: str
    val_fraction: float | None
    seed: int


class ClassificationPreparation(Preparation):
    """Labels are cached apart from tokens, so that counting the classes tokenizes nothing."""

    def __init__(self, options: LabelOptions, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.options = options
        self._classes = options.classes
        self._classes_were_declared = options.classes is not None

    def has(self, stage: Stage) -> bool:
        return super().has(stage) or (stage == "val" and self.options.val_fraction is not None)

    @property
    def classes(self) -> list[str] | None:
        if self._classes is None and self.options.task != "regression":
            self._classes = self._infer_classes()
        return self._classes

    def class_counts(self) -> dict[str, int]:
        if self.classes is None:
            raise ValueError("task='regression' has no classes to count")
        source = self.training_source("Counting the classes", "count them beforehand")
        labels = self._row_labels(source)
        used = np.zeros(len(labels.counts), dtype=bool)
        used[self.splits("train")[0].rows] = True
        numbers = self._numbers(labels, source.locate)[labels.codes[np.repeat(used, labels.counts)]]
        return dict(zip(self.classes, np.bincount(numbers, minlength=len(self.classes)).tolist(), strict=True))

    def settings(self) -> dict[str, Any]:
        options = self.options
        held_out = options.val_fraction and {"fraction": options.val_fraction, "seed": options.seed}
        return super().settings() | {"label_separator": options.separator, "val_fraction": held_out}

    def meanings(self) -> dict[str, Any]:
        return {"task": self.options.task, "classes": self.classes}

    def learned(self) -> dict[str, Any]:
        return super().learned() | {"classes_were_declared": self._classes_were_declared}

    def adopt(self, state: Mapping[str, Any]) -> None:
        super().adopt(state)
        if self.options.classes is None:
            self._classes, self._classes_were_declared = state["classes"], state["classes_were_declared"]
        self.options = replace(self.options, task=state["task"])

    def _wanted(self, stage: Stage) -> dict[str, Wanted]:
        label = Wanted((self.options.label,), kind="label", required=stage != "predict")
        return {"text": Wanted(self.options.text), "label": label}

    def _open(self, stage: Stage) -> list[Source]:
        if stage == "val" and self.options.val_fraction is not None:
            return [Source("val", train.corpora, train.names) for train in self.sources("train")]
        return super()._open(stage)

    def _complete(self, stage: Stage, source: Source, examples: Examples) -> tuple[Examples, Array | None]:
        if stage == "predict":
            return examples, None
        gather: Callable[[Array], Array]
        if self.options.task == "regression":
            gather = self._label_entry(source).arrays["scores"].take
        else:
            labels = self._row_labels(source)
            gather = self._gatherer(self._numbers(labels, source.locate)[labels.codes], labels.counts)
        members = None
        if stage in ("train", "val") and (held_out := self._held_out()):
            members = held_out[1] if stage == "val" else ~held_out[1]
        return replace(examples, labels=gather), members

    def _write_buffer_extras(self, rows: Rows, sink: Sink) -> None:
        self._write_labels(rows, sink, partial(self._numbers, locate=rows.locate))

    def _complete_buffer(self, examples: Examples, arrays: Mapping[str, Array]) -> Examples:
        if self.options.task == "regression":
            return replace(examples, labels=arrays["scores"].take)
        return replace(examples, labels=self._gatherer(arrays["codes"].astype(np.int64), arrays["counts"]))

    def _held_out(self) -> tuple[Any, Array] | None:
        fraction, task, seed = self.options.val_fraction, self.options.task, self.options.seed
        if fraction is None:
            return None
        source = self.training_source("val_fraction", "pass val= instead")
        if task == "regression":
            strata = self._label_entry(source).arrays["scores"]
        else:
            strata = _rarest_labels(self._row_labels(source))
        mask = _stratified_sample(strata, fraction, seed, keep_one_of_each=task != "regression")
        if not mask.any():
            raise CorpusError(f"val_fraction={fraction} of {len(mask)} rows leaves none to validate on")
        return [fraction, task, self.options.separator, int(seed)], mask

    def _infer_classes(self) -> list[str]:
        if self.has("train") or not (self.has("val") or self.has("test")):
            sources = [self.training_source("Finding the classes", "pass classes=, or load a checkpoint")]
        else:
            sources = self.sources("val") + self.sources("test")
            warnings.warn(
                "There is no train split, so the classes are those of val and test. Pass classes= to be sure "
                "that they are numbered as the model numbers them.",
                stacklevel=2,
            )
        found = [(source, self._row_labels(source)) for source in sources]

        def where(name: str) -> str:
            return next(source.locate(row.first_row_with(name)) for source, row in found if name in row.names)

        return infer_classes((name for _, labels in found for name in labels.names), where)

    def _numbers(self, labels: RowLabels, locate: Callable[[int], str]) -> Array:
        """The class of each of the labels' names."""
        return class_numbers(
            labels.names,
            self.classes or [],
            lambda name: locate(labels.first_row_with(name)),
            declared=self._classes_were_declared,
        )

    def _gatherer(self, numbers: Array, counts: Array) -> Callable[[Array], Array]:
        if self.options.task == "multiclass":
            return numbers.take
        starts, width = np.cumsum(counts) - counts, len(self.classes or [])

        def multi_hot(rows: Array) -> Array:
            hot = np.zeros((len(rows), width), dtype=np.float32)
            hot[np.repeat(np.arange(len(rows)), counts[rows]), numbers[spans(starts[rows], counts[rows])]] = 1
            return hot

        return multi_hot

    def _row_labels(self, source: Source) -> RowLabels:
        entry = self._label_entry(source)
        return RowLabels(entry.meta["names"], entry.arrays["codes"], entry.arrays["counts"])

    def _label_entry(self, source: Source) -> Entry:
        def build(writer: Writer) -> dict[str, Any]:
            codes: dict[str, int] = {}

            def number(labels: RowLabels) -> Array:
                return np.array([codes.setdefault(name, len(codes)) for name in labels.names])

            for block in source.blocks():
                self._write_labels(block, writer, number)
                writer.advance(len(block))
            return {"names": list(codes)}

        return self.cached("labels", source, [self.options.task, self.options.separator], build)

    def _write_labels(self, rows: Rows, sink: Sink, number: Callable[[RowLabels], Array]) -> None:
        column, *others = rows.fields["label"]
        if others:
            raise CorpusError(f"{rows.locate(0)}: label takes one file, got {len(others) + 1}")
        if self.options.task == "regression":
            sink.append("scores", read_scores(column, rows.locate))
            return
        labels = read_labels(column, self.options.task, self.options.separator, rows.locate)
        sink.append("codes", number(labels)[labels.codes].astype(np.int32))
        sink.append("counts", labels.counts)


def class_names(classes: Sequence[Any] | None) -> list[str] | None:
    """Declared classes as the text that labels are read as."""
    if classes is None:
        return None
    if isinstance(classes, str | bytes | int | Mapping | Set):
        raise ValueError(f"classes must list the classes, in the order of their numbers, got {classes!r}")
    names = [str(name).lower() if isinstance(name, bool) else str(name).strip() for name in classes]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"classes must name one class or more, each once, got {names}")
    return names


def _rarest_labels(labels: RowLabels) -> Array:
    """For each row, the rank by frequency of its rarest label."""
    by_frequency = np.argsort(np.bincount(labels.codes, minlength=len(labels.names)), kind="stable")
    rarest = np.full(len(labels.counts), len(labels.names))
    np.minimum.at(rarest, np.repeat(np.arange(len(rarest)), labels.counts), by_frequency.argsort()[labels.codes])
    return rarest


def _stratified_sample(strata: Array, fraction: float, seed: int, *, keep_one_of_each: bool) -> Array:
    """Take evenly spaced rows in order of stratum, so that each gives its share to within one row."""
    shuffled = frozen_generator(seed).permutation(len(strata))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    size = round(fraction * len(strata))
    taken = np.zeros(len(strata), dtype=bool)
    taken[(2 * np.arange(size) + 1) * len(strata) // max(2 * size, 1)] = True
    if keep_one_of_each:
        firsts = np.unique(strata[order], return_index=True)[1]
        taken[firsts[np.logical_and.reduceat(taken, firsts)]] = False
    mask = np.empty_like(taken)
    mask[order] = taken
    return mask
