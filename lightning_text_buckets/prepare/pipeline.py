"""Runs a task over its splits: labels, then vocabularies, then tables. Each step runs when it is first needed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from lightning_text_buckets.batching.mixing import EpochRows, MixedRows
from lightning_text_buckets.core.labels.labels import Labels
from lightning_text_buckets.core.task import READING, SplitName, Task
from lightning_text_buckets.corpus import READER_VERSION, Block, CorpusError, changed_in_use
from lightning_text_buckets.corpus.formats.text import peek
from lightning_text_buckets.corpus.sets import Mix
from lightning_text_buckets.corpus.splits import naming_copies
from lightning_text_buckets.loading.collator import Collator
from lightning_text_buckets.prepare.extras import Extras
from lightning_text_buckets.prepare.samples import sample_texts
from lightning_text_buckets.prepare.splits import Split, Splits
from lightning_text_buckets.prepare.subsets import Masks, Subsets
from lightning_text_buckets.prepare.unknown_tokens import check_unknown_tokens
from lightning_text_buckets.prepare.vocabularies import FieldTokenizers
from lightning_text_buckets.store.cache import Cache, Entry, Writer
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import (
    ExampleTable,
    Selection,
    build_in_memory,
    build_table,
    describe_counts,
)
from lightning_text_buckets.tokens import Tokenizer, Trainable, WordVocab, restore_tokenizer, whole


class PreparedSplit(NamedTuple):
    """All that one loader needs to plan its epochs."""

    split: Split
    selection: Selection
    epoch_rows: EpochRows


class Pipeline:
    """The way from text to tables, for every task. Whatever takes a pass over a split is cached by its content.

    Attributes:
        holdout: What ``val_fraction`` and ``fold`` draw: whole groups of equal ``"inputs"``, or single ``"rows"``.
    """

    def __init__(
        self, task: Task, splits: Splits, tokenizer: Any, cache: Cache, extras: Extras, subsets: Subsets
    ) -> None:
        self.task, self.splits, self._cache, self._extras, self._subsets = task, splits, cache, extras, subsets
        specs = task.tokenizer_of_each_field(WordVocab() if tokenizer is None else tokenizer)
        self.tokenizers = FieldTokenizers(specs, cache, self._train_vocabulary, self._sample_texts)
        self._prepared: dict[SplitName, list[PreparedSplit]] = {}
        self._fingerprints: dict[str, list[str]] = {}
        self._stream_was_inspected = False
        self.holdout: Literal["inputs", "rows"] = "inputs"
        self._saved_corpus: list[str] | None = None
        self._drawn_masks: Masks | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process maps the cache again, and is sent no copy of it.
        return vars(self) | {"_prepared": {}, "_drawn_masks": None}

    def has(self, name: SplitName) -> bool:
        return self.splits.given[name] is not None or self._is_held_out(name)

    def learn_classes(self) -> None:
        """Find the task's classes, if it has classes and they are not yet known."""
        labels = self.task.labels
        if labels is None or not labels.lacks_classes:
            return
        if self.splits.streaming and self.has("train") and (listed := _listed_classes(self.splits["train"])):
            labels.classes, labels.declared = listed, True
            return
        if from_train := self.has("train") or not (self.has("val") or self.has("test")):
            splits = [self.splits.whole_train("Finding the classes", "pass classes=, or load a checkpoint")]
        else:
            splits = self.splits["val"] + self.splits["test"]
        with _reporting(*splits):
            listed = _listed_classes(splits)
            found = labels.find_classes([self._read_labels(labels, split) for split in splits], listed)
        if not (from_train or listed or found == [str(number) for number in range(len(found))]):
            raise ValueError(
                f"There is no train split, and the labels of {splits[0].files} do not tell how the model numbers its "
                f"classes. Load a checkpoint, or pass classes= in the model's order; the labels are {found!r:.200}"
            )
        labels.classes, labels.declared = found, bool(listed)

    def label_names(self, name: SplitName) -> list[str]:
        """The labels that a split lists or has, as it spells them. Those of a stream are not known."""
        labels, is_streamed = self.task.labels, name == "train" and self.splits.streaming
        if labels is None or name == "predict" or not self.has(name) or is_streamed:
            return []
        splits = self.splits["train" if self._is_held_out(name) else name]
        with _reporting(*splits):
            found = [each for split in splits for each in labels.names_in(self._read_labels(labels, split))]
        return list(dict.fromkeys([*_listed_classes(splits), *found]))

    def take_classes(self, classes: Sequence[str]) -> None:
        """Number the labels as a model numbers its outputs."""
        labels, weights = self.task.labels, self.task.class_weights
        assert labels is not None
        labels.classes, labels.declared = list(classes), False  # so a label that is a number is no class's number
        if weights and weights.balanced and not weights.balanced.keys() <= set(classes):
            weights.balanced = None
        self._forget()

    def prepare(self, name: SplitName) -> list[PreparedSplit]:
        """One prepared split for each loader, tokenized now or taken from the cache."""
        if name not in self._prepared:
            if name == "train" or self._is_held_out(name):
                self._leave_rules_of_another_corpus()
            splits = [replace(self.splits["train"][0], title=name)] if self._is_held_out(name) else self.splits[name]
            with _reporting(*splits):
                self._prepared[name] = [self._prepare(name, split) for split in splits]
        return self._prepared[name]

    def prepare_buffer(self, blocks: Iterable[Block]) -> Selection:
        """The same for some rows of the training stream, which are held in memory."""
        first, blocks = peek(iter(blocks))
        table = build_in_memory(blocks, partial(self._encode, "train"))
        kept = self._subsets.stream_mask(table.columns["row_numbers"])
        selection = self._weighted(self.task.select(table, "train", kept))
        if first and len(selection.rows) > 1 and not self._stream_was_inspected:  # one row may be a rank's filler
            self._inspect("train", self.splits["train"][0], selection, [first])
            self._stream_was_inspected = True
        return selection

    def collator(self, name: SplitName, split: Split) -> Collator:
        names = None if split.names is None else np.array(split.names, dtype=object)
        collator, weights = (
            self.task.collator(name, self.tokenizers),
            None if name == "predict" else self.class_weights(),
        )
        return replace(collator, split=name, corpus_names=names, extras=self._extras.columns, class_weights=weights)

    def class_weights(self) -> Array | None:
        """The weight of each class number, if the classes have weights."""
        if (weights := self.task.class_weights) is None or self.task.labels is None:
            return None
        self.learn_classes()
        if weights.needs_counts:
            self.splits.whole_train("class_weights='balanced'", "pass the weights by class, or load a checkpoint")
            self.prepare("train")
        return weights.of(self.task.labels.classes or [])

    def settings(self) -> dict[str, Any]:
        """The options that, with the corpus and the tokenizers, decide what each training row holds."""
        return {"streaming": self.splits.streaming, **self._subsets.settings(), **self.task.settings()}

    def load_state(self, state: dict[str, Any]) -> None:
        """Encode rows from now on as the run that saved a checkpoint did."""
        self.splits.downloads.load_state(state.get("downloads"))
        self.tokenizers.load_state(state["tokenizers"])
        self.task.load_state(state)
        self._take_holdout(state)
        self._forget()

    def resume(self, state: dict[str, Any]) -> bool:
        """Take from a checkpoint what this run might have learned otherwise. Returns whether anything may change."""
        if stale := self.splits.resume_downloads(state.get("downloads")):
            self._fingerprints.clear()
            self.load_state(state)  # in place of what was learned from a later version of a URL
        holdout = self.holdout
        self._take_holdout(state)
        other_rules = self.task.resume(state) or holdout != self.holdout
        if changed := self.tokenizers.load_state(state["tokenizers"], resuming=True) or other_rules:
            self._forget()
        return changed or stale

    def _take_holdout(self, state: dict[str, Any]) -> None:
        self.holdout = state.get("holdout", "rows")
        self._saved_corpus = state["training"] and state["training"]["corpus"]

    def _leave_rules_of_another_corpus(self) -> None:
        """A checkpoint's rules hold for the corpus that it was trained on. A new corpus gets today's."""
        if self.task.strict or not (self._saved_corpus and self.has("train")):
            return
        if self._saved_corpus != self.splits["train"][0].fingerprint:
            self.holdout = "inputs"
            self.task.read_as(READING)
            self._forget()

    def _forget(self) -> None:
        self._prepared.clear()
        self._drawn_masks = None
        if self.splits.forget_if_read_otherwise():
            self._fingerprints.clear()

    def _prepare(self, name: SplitName, split: Split) -> PreparedSplit:
        task, labels = self.task, self.task.labels
        if name != "predict":
            self.learn_classes()
            if labels is not None and labels.classes and not any(_class_names(split)):
                labels.check(self._read_labels(labels, split))
        key = [task.encoding_key(name, self.tokenizers), self._extras.key, self.tokenizers.functions_key(split)]
        table = self._cached_table("tokens", split, key, partial(self._encode, name))
        kept = np.ones(len(table), dtype=bool)
        if (name == "train" and self._subsets) or self._is_held_out(name):
            kept = getattr(self._masks(), name)[table.input_rows(np.arange(len(table)))]
        selection = task.select(table, name, kept)
        epoch_rows = _epoch_rows(split, selection, self.splits.given[name])
        self._inspect(name, split, selection, split.blocks())
        if name == "train" and "weights" in table.columns and not table.columns["weights"][selection.rows].any():
            raise CorpusError(f"{split.files}: every row of train has the weight 0. Check the column of weight=")
        if name == "train" and labels and task.class_weights and task.class_weights.needs_counts:
            task.class_weights.balance(labels.classes or [], _class_totals(task, selection, epoch_rows))
        return PreparedSplit(split, selection if name == "predict" else self._weighted(selection), epoch_rows)

    def _encode(self, name: SplitName, block: Block) -> ExampleTable:
        return self._extras.add_to(self.task.encode(block, name, self.tokenizers), block)

    def _weighted(self, selection: Selection) -> Selection:
        """Class weights are applied here, and not in the cache, since they may depend on which rows are used."""
        if (by_class := self.class_weights()) is None:
            return selection
        columns, classes = dict(selection.table.columns), self.task.target_classes(selection.table)
        rows = np.repeat(np.arange(len(classes.lengths)), classes.lengths)
        means = np.bincount(rows, by_class[classes.values], len(classes.lengths)) / classes.lengths.clip(1)
        columns["own weights"] = columns.get("weights", np.ones(len(means), np.float32))
        columns["weights"] = means.astype(np.float32) * columns["own weights"]
        return replace(selection, table=replace(selection.table, columns=columns))

    def _inspect(self, name: SplitName, split: Split, selection: Selection, blocks: Iterable[Block]) -> None:
        """Speak up where the rows say little to a model."""
        inputs = [column for field, column in selection.table.fields.items() if not self.task.fields[field].target]
        if name != "predict" and len(selection.rows) and all(column.empty[selection.rows].all() for column in inputs):
            raise CorpusError(
                f"{selection.table.locate(int(selection.rows[0]))}: this text is empty, and so are all the others of "
                f"{split.title}. Check that the right column is named"
            )
        check_unknown_tokens(split.title, selection, blocks, self.task, self.tokenizers)

    def _read_labels(self, labels: Labels, split: Split) -> ExampleTable:
        return self._cached_table("labels", split, labels.key, labels.read)

    def _is_held_out(self, name: SplitName) -> bool:
        return name == "val" and self._subsets.holdout_option is not None

    def _masks(self) -> Masks:
        """The rows of the training split to train on, and those to validate on. Nothing is tokenized to find them."""
        self._drawn_masks = self._drawn_masks or self._draw_masks(self.splits["train"][0])
        return self._drawn_masks

    def _draw_masks(self, split: Split) -> Masks:
        is_grouped = self._subsets.holdout_option is not None and self.holdout == "inputs"
        if (labels := self.task.labels) is not None:
            table = self._read_labels(labels, split)
            labelled = ~table.columns["unlabelled"]
            inputs = self._input_digests(split)[labelled] if is_grouped else None
            train, val = ~labelled, np.zeros_like(labelled)  # unlabelled rows stay in train, which counts them
            train[labelled], val[labelled] = self._subsets.masks(labels.strata(table)[labelled], inputs)
            return Masks(train, val)
        inputs = self._input_digests(split)
        if self.task.merges_equal_inputs:  # the shares are then of examples, and not of rows
            examples, example_of_row = np.unique(inputs, return_inverse=True)
            return Masks(*(mask[example_of_row] for mask in self._subsets.masks(np.zeros(len(examples), np.int8))))
        return self._subsets.masks(np.zeros(len(inputs), np.int8), inputs if is_grouped else None)

    def _input_digests(self, split: Split) -> Array:
        def read(block: Block) -> ExampleTable:
            digests = np.fromiter(
                (xxhash.xxh3_64_intdigest(row.encode()) for row in self.task.inputs(block)), np.uint64
            )
            return ExampleTable({}, np.ones(len(block), np.int8), {"digests": digests}, block.locate)

        return self._cached_table("inputs", split, self.task.inputs_key, read).columns["digests"]

    def _train_vocabulary(self, trainable: Trainable, fields: Sequence[str]) -> Tokenizer:
        remedy = "pass a ready tokenizer=, such as a Hub name or a saved vocabulary, or load a checkpoint"
        if not self.has("train"):  # a file that cannot be read is the first thing to mend
            for other in (split for name in self.splits.given for split in self.splits[name]):
                next(other.blocks())
        split, labels = self.splits.whole_train("Building a vocabulary", remedy), self.task.labels

        def texts(writer: Writer) -> Iterator[pa.Array]:
            trained_on, first = self._masks().train if self._subsets else None, 0
            for block in split.blocks(writer.advance):
                rows = np.arange(first, first := first + len(block))
                # Rows past the mask mean that the file has changed, which its reader raises at the end.
                kept = None if trained_on is None else trained_on.take(rows, mode="clip")
                for column in (each for name in fields for each in self.task.vocabulary_texts(block, name)):
                    yield column if kept is None else column.filter(kept)

        joins = {name: self.task.fields[name].joins for name in fields}
        drawn = [self._subsets.settings(), self.holdout, labels and labels.key, self.task.inputs_key]
        key: list[Any] = [trainable.fingerprint, joins, self.task.templates(), self.tokenizers.functions_key(split)]
        key.append(drawn if self._subsets else None)
        entry = self._cached("vocabulary", split, key, lambda writer: trainable.fit(texts(writer)).state())
        tokenizer = restore_tokenizer(entry.meta, like=trainable)
        assert tokenizer is not None
        return tokenizer

    def _sample_texts(self, split: Split, field: str) -> list[str]:
        def sample(blocks: Iterable[Block]) -> list[str]:
            return sample_texts(whole(text) for block in blocks for text in self.task.texts(block, field))

        if split.title == "predict" and self.task.fields[field].target:
            return []
        if split.title == "train" and self.splits.streaming:
            return sample(islice(split.blocks(), 1))
        key = [field, self.task.fields[field].joins, self.task.templates()]
        return self._cached("sample", split, key, lambda writer: sample(split.blocks(writer.advance))).meta

    def _cached_table(self, what: str, split: Split, key: Any, encode: Callable[[Block], ExampleTable]) -> ExampleTable:
        entry = self._cached(what, split, key, lambda writer: build_table(split.blocks(writer.advance), encode, writer))
        return ExampleTable.from_arrays(entry.arrays, split.locate)

    def _cached(self, what: str, split: Split, key: Any, build: Callable[[Writer], Any]) -> Entry:
        # A copy of this pipeline opens the files again, and must find those that it has learned from.
        if self._fingerprints.setdefault(split.title, split.fingerprint) != split.fingerprint:
            raise changed_in_use(split.files)
        key = {"what": what, "reader": READER_VERSION, "content": split.fingerprint, "options": key}
        key["strict"] = self.task.strict
        key["class names"] = _class_names(split)  # which the fingerprint of rows in memory leaves out
        return self._cache.entry(key, build, description=f"{split.title}: {what}", corpus=split.files)


@contextmanager
def _reporting(*splits: Split) -> Iterator[None]:
    """Trace an error about a row to its file: to a change in it, or to its downloaded copy."""
    parts = [part for split in splits for corpus in split.corpora for part in corpus.parts]
    with naming_copies(parts):
        try:
            yield
        except CorpusError:
            for file in (file for part in parts for file in part.stored_files):
                file.refuse_if_changed()
            raise


def _class_names(split: Split) -> list[tuple[str, ...] | None]:
    return [corpus.class_names for corpus in split.corpora]


def _listed_classes(splits: Sequence[Split]) -> list[str]:
    return list(dict.fromkeys(name for split in splits for names in _class_names(split) for name in names or ()))


def _class_totals(task: Task, selection: Selection, epoch_rows: EpochRows) -> Array:
    """What each class weighs in an average epoch, before its own weight."""
    columns, rows = selection.table.columns, selection.rows
    weights = columns["weights"][rows].astype(float) if "weights" in columns else np.ones(len(rows))
    corpora = columns["corpus"][rows]
    seen = np.bincount(columns["corpus"][epoch_rows.of_epoch(0, 0)], minlength=corpora[-1] + 1)
    classes, weights = task.target_classes(selection.table).take(rows), weights * (seen / np.bincount(corpora))[corpora]
    return np.bincount(classes.values, np.repeat(weights, classes.lengths), len(task.outputs()["classes"]))


def _epoch_rows(split: Split, selection: Selection, given: Any) -> EpochRows:
    table, rows = selection.table, selection.rows
    by_corpus = np.split(rows, np.searchsorted(table.columns["corpus"][rows], range(1, len(split.corpora))))
    for corpus, left in zip(split.corpora, by_corpus, strict=True):
        if not len(left):
            reasons = describe_counts(selection.dropped) or "val_fraction, fold or train_fraction took all"
            raise CorpusError(f"no row of {corpus.name} is left for {split.title}: {reasons}")
    if isinstance(given, Mix):
        return MixedRows(by_corpus, given.shares(list(map(len, by_corpus))), table.lengths, tuple(table.fields))
    return EpochRows(rows, table.lengths, tuple(table.fields))
