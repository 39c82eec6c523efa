"""What the DataModules that read text share: a pipeline from files to feeds, and its tokenizers."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from lightning_text_buckets.batching import BatchingPolicy
from lightning_text_buckets.batching.default_budget import USUAL_BUDGET, budget_for_training, with_budget
from lightning_text_buckets.batching.mixing import EpochRows
from lightning_text_buckets.batching.policy import key_column_of
from lightning_text_buckets.common.arguments import one_of, whole_number
from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.core.context import Context, SplitName
from lightning_text_buckets.core.labels.labels import Labels
from lightning_text_buckets.core.limits import Limits, MaxLength, MinLength, Overlong, TruncationSide
from lightning_text_buckets.core.options import options_of
from lightning_text_buckets.core.parts import Part, parts_of
from lightning_text_buckets.core.task import Task, checked_task
from lightning_text_buckets.corpus import Column, CorpusError
from lightning_text_buckets.datamodules import checkpoint, hyperparameters, lightning_state
from lightning_text_buckets.datamodules.feeds import FeedOptions, indexed_feeds, make_feeds
from lightning_text_buckets.datamodules.hooks import SPLITS, FeedDataModule
from lightning_text_buckets.datamodules.migration import migrate
from lightning_text_buckets.datamodules.resizing import fit_on_loading
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.collator import padded_inputs, real_tokens
from lightning_text_buckets.loading.feed import Feed, LoneRun, Run
from lightning_text_buckets.loading.inputs import Tokens
from lightning_text_buckets.loading.loader import TextLoader
from lightning_text_buckets.loading.streamed import StreamedFeed
from lightning_text_buckets.prepare.extras import ExtraColumns, Extras
from lightning_text_buckets.prepare.pipeline import Pipeline, PreparedSplit
from lightning_text_buckets.prepare.splits import Splits
from lightning_text_buckets.prepare.subsets import Subsets
from lightning_text_buckets.report.compare import Comparison
from lightning_text_buckets.report.preview import preview
from lightning_text_buckets.report.report import Report
from lightning_text_buckets.store.cache import Cache
from lightning_text_buckets.store.table import describe_counts
from lightning_text_buckets.tokens import FieldEncoder, Tokenizer

if TYPE_CHECKING:
    from lightning_text_buckets.core.objective import Objective

log = logging.getLogger(__name__)

_USUAL_TARGET = 512


class TextDataModule(FeedDataModule):
    """Reads, tokenizes, caches and batches text for any ``Task``.

    Example::

        data = TextDataModule(MaskedLM(column="body"), "train.jsonl", tokenizer="google-bert/bert-base-cased")

    Args:
        task: Says which columns are read, and what a batch holds.
        train, val, test, predict: A path, URL or glob; a ``CorpusFile``; a mapping from field to line-aligned
            file; or rows in memory. ``train`` may be a ``Mix``, ``val`` and ``test`` ``NamedSets``.

    The other arguments are those of every DataModule, and ``help()`` describes them under ``__init__``.
    """

    def __init__(
        self,
        task: Task,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        extras: ExtraColumns = None,
        weight: Column | None = None,
        val_fraction: float | None = None,
        fold: Sequence[int] | None = None,
        train_fraction: float | None = None,
        tokenizer: Any = None,
        batching: BatchingPolicy | None = None,
        eval_batching: BatchingPolicy | None = None,
        max_length: MaxLength = "auto",
        min_length: MinLength = 0,
        overlong: Overlong | None = None,
        overlap: int | None = None,
        truncation_side: TruncationSide = None,
        header: bool | None = None,
        seed: int | None = 0,
        cache_dir: str | os.PathLike[str] | None = None,
        transform: Callable[[Batch], Any] | None = None,
        scale_loss: bool | None = None,
        streaming: bool = False,
        buffer_size: int = 16_384,
        steps_per_epoch: int | None = None,
    ) -> None:
        """Nothing is read until something needs it. Every DataModule takes these arguments, beside its own.

        Args:
            extras: Further columns to carry into ``batch.extras`` and out beside the predictions. A mapping declares
                their types, as in ``{"price": "float"}``, for a file that has none.
            weight: The column that says how much each row weighs in the loss.
            val_fraction: The share of ``train`` to validate on instead, drawn by ``seed`` from each class.
                Rows with equal inputs stay on one side.
            fold: ``(i, k)`` validates on fold ``i`` of ``k``, from 0, and trains on the others, by the same rules.
            train_fraction: The share of ``train`` to use, drawn by ``seed`` from each class.
            tokenizer: One for all fields, or a mapping by field. By default, a word vocabulary built from ``train``.
            batching: The policy for training; ``MaxTokens()`` by default.
            eval_batching: The policy for the other splits; ``batching`` by default.
            max_length, min_length: Tokens in a field, special ones included; one number, or a mapping by field.
                None is no limit. ``"auto"`` is a checkpoint's ``max_length``, or else the tokenizer's own, within a
                budget that you set. For windows, and where the tokenizer has none, that is at most 4,096.
            overlong: What happens to a longer row: ``"split"`` into windows, ``"truncate"``, ``"drop"`` from training
                and truncate elsewhere, or ``"error"``. By default, plain text, tagging and question answering are
                split. Other rows are truncated to a ``max_length`` that you set, and otherwise are an error.
            overlap: The tokens that a window shares with the one before.
            truncation_side: ``"left"`` keeps the end of a long text, and ``"right"`` its start; or a mapping by field.
            header: Whether files begin with column names. By default they do, unless columns are positions.
            seed: Decides the order of the batches, with the epoch.
            cache_dir: Where tokens are kept: by default ``$LTB_CACHE_DIR``, or else the user's cache folder.
            transform: Applied to each batch last.
            scale_loss: Whether the loss of a training step that used neither ``loss_scale`` nor ``reduce`` is a mean,
                and so is multiplied by ``loss_scale``. By default it is, unless it is a bare sum.
            streaming: Whether to read ``train`` as training goes, with no pass over it first.
            buffer_size: The rows that each rank of a stream batches at a time.
            steps_per_epoch: Makes a stream endless, and cuts it into epochs of this many steps.
        """
        seed = 0 if seed is None else seed
        limits = Limits.of(checked_task(task), min_length, max_length, overlong, truncation_side, overlap)
        super().__init__(
            FeedOptions(batching, eval_batching, seed, buffer_size, steps_per_epoch, scale_loss), transform
        )
        hyperparameters.allow_logging(task)
        if steps_per_epoch is not None and not streaming:
            raise ValueError("steps_per_epoch needs streaming=True; otherwise use Trainer(limit_train_batches=)")
        subsets = Subsets(seed, val_fraction=val_fraction, fold=fold, train_fraction=train_fraction)
        if (option := subsets.holdout_option) and (val is not None or train is None or streaming):
            raise ValueError(f"{option} takes a pass over train, and goes with neither val= nor streaming")
        cache, columns = Cache(cache_dir), Extras(extras, weight)
        given = dict(zip(SPLITS, (train, val, test, predict), strict=True))
        splits = Splits(given, task, columns, header=header, streaming=streaming, cache=cache)
        self._pipeline = Pipeline(task, limits, splits, tokenizer, cache, columns, subsets, (batching, eval_batching))
        self.cache = cache
        self._logged: set[SplitName] = set()
        self._evaluated: dict[str, Any] | None = None  # the state that was loaded for anything but a resume

    @property
    def text_task(self) -> Any:
        """The ``Task``, with any options that it has inherited from a checkpoint."""
        return self._pipeline.task

    def objective(self) -> "Objective":
        """The loss, the predictions and the metrics of the task."""
        return self.text_task.objective(self.context())

    @property
    def tokenizers(self) -> Mapping[str, Tokenizer]:
        """The tokenizer of each field."""
        return self._pipeline.tokenizers

    @property
    def vocab_size(self) -> int:
        """The size of the vocabulary of the text, or of the target."""
        return self.tokenizers[self._output_field].vocab_size

    @property
    def pad_id(self) -> int:
        """The padding id of the text, or of the target."""
        return self.tokenizers[self._output_field].pad_id

    @property
    def classes(self) -> list[str] | None:
        """The name of each class number, or None for regression and for a task without labels."""
        self._pipeline.learn_classes()
        return self._pipeline.learned.classes

    @property
    def num_classes(self) -> int:
        """The width of a classifier's output: 1 for regression."""
        return 1 if self._labels.kind == "regression" else len(self.classes or ())

    @property
    def class_weights(self) -> torch.Tensor | None:
        """The weight of each class number, or None without ``class_weights=``. It is on the CPU."""
        return None if (weights := self._pipeline.class_weights()) is None else torch.from_numpy(weights)

    @property
    def class_counts(self) -> dict[str, int]:
        """How many targets each class has in the training rows, in the order of ``classes``."""
        if (labels := self._labels).kind == "regression" or (classes := self.classes) is None:
            raise ValueError("task='regression' has no classes to count")
        self._pipeline.splits.whole_train("Counting the classes", "count them beforehand")
        selection = self._pipeline.prepare("train")[0].selection
        has_row_labels = "labels" in selection.table.columns  # which each of a row's windows repeats
        rows = selection.input_rows if has_row_labels else selection.rows
        numbers = labels.target_classes(selection.table).take(rows).values
        return dict(zip(classes, np.bincount(numbers, minlength=len(classes)).tolist(), strict=True))

    def decode(self, ids: Any) -> Any:
        """Turn ids of the text, or of the target, into text without special tokens.

        One row gives one string. Several rows, or the real rows of a ``Batch``, give a list of strings.
        """
        field = self._output_field
        if isinstance(ids, Batch):
            inputs = self.text_task.inputs(self.context(cast(SplitName, ids.split)))
            fields = {each.field: (key, each) for key, each in inputs.items() if isinstance(each, Tokens)}
            key, tokens = fields.get(field) or next(iter(fields.values()))  # prediction has no target
            padded = padded_inputs(ids, inputs)
            rows = zip(padded[key][: ids.num_rows], real_tokens(padded, key, tokens), strict=False)
            return [self.tokenizers[tokens.field].decode(row[real]) for row, real in rows]
        values = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if getattr(ids, "ndim", 1) > 1 or (values and isinstance(plain(values[0]), list)):
            return [self.tokenizers[field].decode(row) for row in values]
        return self.tokenizers[field].decode(values)

    def preview(self, rows: int = 3, *, split: SplitName | None = None) -> None:
        """Print a few rows as the model gets them, from ``split`` or else the first split that there is."""
        name: SplitName = one_of("split", split, SPLITS) if split else next(filter(self.has_split, SPLITS), SPLITS[0])
        if not self.has_split(name):
            raise ValueError(f"there is no {name} split to preview")
        feed = make_feeds(self._pipeline, name, self._feed_options(name), Run())[0]
        loader = TextLoader(feed.dataset, sampler=feed, transform=self.transform)
        print(preview(loader, whole_number("rows", rows), self.context(name), self))

    def report(self, world_size: int = 1) -> Report:
        """Describe the training split, and what each policy would make of it on ``world_size`` ranks."""
        return self._comparison(world_size).report()

    def fill_cache(self, executor: Executor | None = None, *, splits: Sequence[SplitName] = SPLITS) -> None:
        """Tokenize the splits that are not streamed, on the workers of ``executor`` or else in this process.

        The workers must see the files and the cache under the same paths.
        """
        with self._pipeline.splits.builder.using(executor):
            for name in splits:
                if one_of("splits", name, SPLITS) != "train" or not self._pipeline.splits.streaming:
                    self._pipeline.prepare(name)

    # For the callbacks and the commands.

    def context(self, split: SplitName = "train") -> Context:
        """What the task is given for a split. It reads no labels, so it has ``classes`` only once they are known."""
        return self._pipeline.context(split)

    def arguments(self) -> dict[str, Any]:
        """The task's options and the limits in plain values, as a named DataModule takes them."""
        return plain(options_of(self.text_task) | self._pipeline.limits.arguments())

    def loader_for(self, rows: Any) -> TextLoader:
        """A loader to predict for some rows in this process alone. It caches nothing, and changes nothing here."""
        prepared, options = [self._pipeline.prepare_rows(rows)], self._feed_options("predict")
        (feed,) = indexed_feeds(self._pipeline, "predict", prepared, options, LoneRun())
        loader = TextLoader(feed.dataset, sampler=feed, transform=self.transform)
        vars(loader)["datamodule"] = self
        if counts := describe_counts(prepared[0].selection.counts):
            log.warning("predict: of %s rows, %s", f"{len(prepared[0].selection.input_rows):,}", counts)
        return loader

    def every_row(self, name: SplitName, run: Run) -> Iterator[Batch]:
        """One rank's share of a pass over each row of a split, also those that an epoch may leave out."""
        if name == "train" and self._pipeline.splits.streaming:
            raise NotImplementedError("A stream has no such pass, so leave out streaming=True.")
        options = self._feed_options(name)
        options = replace(options, eval_batching=options.policy(name))
        for split, selection, _ in self._pipeline.prepare(name):
            table = selection.table  # the longest rows come first, so that what they cannot pass is found at once
            order = np.argsort(-table.lengths(selection.rows).sum(1), kind="stable")
            rows = EpochRows(selection.rows[order], table.lengths, tuple(table.fields))
            (feed,) = indexed_feeds(self._pipeline, "val", [PreparedSplit(split, selection, rows)], options, run)
            loader = TextLoader(rows, sampler=feed, transform=self.transform)
            yield from (loader.apply_transform(replace(batch, split=name)) for batch in feed.batches(feed.start()))

    def tokens_lost(self) -> dict[str, int]:
        """For each split that has been read and has lost any, the tokens that the limits cut off or dropped."""
        lost = dict(self._pipeline.tokens_lost)
        if isinstance(self._train_feed, StreamedFeed):
            lost["train"] = self._train_feed.tokens_lost
        return {name: count for name, count in lost.items() if count}

    def has_split(self, name: SplitName) -> bool:
        """Whether the split was given or, for ``"val"``, is held out of ``train``."""
        return self._pipeline.has(name)

    def given_splits(self) -> Mapping[SplitName, Any]:
        """What was passed as each split."""
        return self._pipeline.splits.given

    def encoder(self, field: str) -> FieldEncoder:
        """What makes the ids of a field, and knows its special tokens."""
        return self.context().encoders[field]

    def given_tokenizer(self, field: str) -> Any:
        """What was passed as a field's ``tokenizer``."""
        return self._pipeline.tokenizers.given(field)

    def adopt(self, state: dict[str, Any]) -> None:
        """Before a resume, read the corpus as the run that saved ``state`` did, so that a model made now fits it."""
        if self._pipeline.resume(migrate(state)):
            self._feeds.clear()

    def longest_rows(self, name: SplitName) -> dict[str, tuple[int, Callable[[], str]]]:
        """For each field, its greatest length in a split, and a function that gives that row's file and line.

        It is empty for a stream, whose rows are not known beforehand.
        """
        found: dict[str, tuple[int, Callable[[], str]]] = {}
        for _, selection, _ in (
            () if name == "train" and self._pipeline.splits.streaming else self._pipeline.prepare(name)
        ):
            for field, column in selection.table.fields.items():
                row = int(selection.rows[column.lengths[selection.rows].argmax()])
                if field not in found or column.lengths[row] > found[field][0]:
                    found[field] = int(column.lengths[row]), partial(selection.table.locate, row)
        return found

    def read_prediction(self, value: Any) -> Any:
        """Turn what ``predict_step`` returned for one row into the user's terms, such as a class's name."""
        return self.text_task.read_prediction(value, self)

    def read_scores(self, probabilities: Any) -> tuple[Any, dict[str, Any]]:
        """From a row's probability of each class to a value for ``read_prediction``, and the scores by class name."""
        return self._labels.read_scores(probabilities, self.classes or [])

    @property
    def list_separator(self) -> str:
        """What stands between the items of a prediction that is a list, in a line of text."""
        return (self.text_task.labelling or Labels).list_separator

    def prediction_parts(self, batch: Batch, values: list[Any]) -> list[Part]:
        """The value of each real row of a batch, with what the task needs to merge it with others."""
        return parts_of(batch, values)

    def join_prediction(self, parts: list[Part]) -> Any:
        """The value for ``read_prediction``, from the parts that share a number in ``batch.indices``."""
        return self.text_task.merge(parts)

    def describe_input(self) -> Any:
        """In plain values, what decides the rows to predict for and how a prediction is read."""
        encoding = self._pipeline.token_keys("predict"), self.arguments()
        return plain([self._describe_split("predict"), self.known_classes, *encoding])

    def count_input_rows(self, name: SplitName) -> int:
        """How many rows an indexed split was read as. The task may have made more of them."""
        table = self._pipeline.prepare(name)[0].selection.table
        return int(table.input_rows(np.array([len(table) - 1]))[0]) + 1

    @property
    def fixed_classes(self) -> list[str] | None:
        """The classes that the user or a checkpoint gave, which a model's do not replace."""
        return self.known_classes if self._pipeline.classes_are_fixed else None

    @property
    def known_classes(self) -> list[str] | None:
        """The classes so far. Unlike ``classes``, it reads nothing."""
        return self._pipeline.learned.classes

    def label_names(self, name: SplitName) -> list[str]:
        """The labels that a split lists or has, as it spells them. A stream's are not known."""
        return self._pipeline.label_names(name)

    def take_classes(self, classes: Sequence[str]) -> None:
        """Number the labels as a model numbers its outputs."""
        if self.text_task.labelling and list(classes) != self.known_classes:
            self._pipeline.take_classes(classes)
            self._feeds.clear()

    def take_objective(self, objective: "Objective") -> None:
        """With no training split to decide it, encode rows as the model that has this objective knows them."""
        if not self.has_split("train") and (task := self.text_task.for_objective(objective)) != self.text_task:
            self._pipeline.take_task(task)
            self._feeds.clear()

    def longest_target(self, name: SplitName) -> int | None:
        """The most tokens that a model must write for a row of a split, or None where that is not known."""
        field, limits = self._output_field, self._pipeline.limits
        if name == "train" and self._pipeline.splits.streaming:
            length = limits.max_length[field]  # a tokenizer's own says nothing of how long the targets are
            return min(length, _USUAL_TARGET) if length and field in limits.unset else length
        longest = 0
        for _, selection, _ in self._pipeline.prepare(name):
            table = selection.table
            column, lengths = table.fields[field], table.columns.get("target_lengths", table.targets)
            if "references" in table.columns:  # they are scored whole, and a token has a byte at least
                most = np.maximum(lengths, table.columns["references"].sizes.max(initial=0) + 1)
                lengths = np.minimum(lengths + column.full_lengths - column.lengths, most)
            longest = max(longest, int(lengths[selection.rows].max()))
        return min(longest, _USUAL_TARGET) if limits.splits and field in limits.unset else longest

    def describe_saving(self, world_size: int) -> str | None:
        """The report's sentence on the padding saved, without the rest of its work. None for a stream."""
        return None if self._pipeline.splits.streaming else self._comparison(world_size).saving()

    def budget_holds_every_row(self, max_tokens: int) -> bool:
        self.use_budget(max_tokens)
        # A stream may yet bring a row of any length up to max_length.
        limits = self._pipeline.limits.max_length.values() if self._pipeline.splits.streaming else ()
        if any(limit is None or limit > max_tokens for limit in limits):
            return False
        return super().budget_holds_every_row(max_tokens)

    def setup(self, stage: str | None = None) -> None:
        """A Trainer reads its checkpoint after this, and the checkpoint's rules may accept a file that today's refuse.

        So a refusal waits for the loaders, which raise it again.
        """
        if trainer := self._running_trainer():
            fit_on_loading(trainer.lightning_module)
        try:
            super().setup(stage)
        except Exception as error:
            is_early = stage == "fit" and self._running_trainer() is not None
            if not (is_early and all(self._run.gather_from_processes(isinstance(error, CorpusError)))):
                raise

    def on_exception(self, exception: BaseException) -> None:
        """Lightning loads the weights first. Where they do not fit since the data changed, say what did."""
        if self.trainer is not None and self._restored is None and isinstance(exception, RuntimeError):
            name = type(self).__qualname__
            state = lightning_state.loaded_checkpoint(self.trainer).get(name)
            if state is not None and self._is_fitting():
                size = self.vocab_size
                self.adopt(state)
                checkpoint.refuse_changes(migrate(state), self._pipeline, training=True)
                if size != self.vocab_size:
                    raise ValueError(
                        f"The checkpoint has a vocabulary of {self.vocab_size:,} tokens, and the model was made for "
                        f"{size:,}. Before you make the model, call data.load_state_dict(torch.load(path)[{name!r}])."
                    )

    @property
    def _output_field(self) -> str:
        """The field that ``vocab_size``, ``pad_id`` and ``decode`` refer to: the first target, or else the first."""
        fields = self.text_task.token_fields
        return next((name for name, field in fields.items() if field.target), next(iter(fields)))

    @property
    def _labels(self) -> Labels:
        if (labels := self.text_task.labelling) is None:
            raise AttributeError(f"{type(self.text_task).__name__} has no classes")
        return labels

    def _loaders(self, name: SplitName) -> TextLoader | list[TextLoader]:
        if self._running_trainer() and self._is_fitting():
            self._evaluated = None  # the weights will no longer be the checkpoint's
        elif name == "val" and self._evaluated is not None:
            checkpoint.refuse_other_held_out_rows(self._evaluated, self._pipeline)
        return super()._loaders(name)

    def _make_feeds(self, name: SplitName) -> list[Feed]:
        # This is the only moment after a checkpoint is read and before rows are encoded.
        if (trainer := self._running_trainer()) and (match := getattr(trainer.lightning_module, "match_classes", None)):
            match(self, name)
        self._pipeline.check_lengths(name)
        generates = getattr(trainer and trainer.lightning_module, "generates_to_score", False)
        feeds = make_feeds(self._pipeline, name, replace(self._feed_options(name), generates=generates), self._run)
        if self._run.rank == 0 and name not in self._logged:
            self._log_filtered_rows(name)
        return feeds

    def _with_default_budget(self, policy: BatchingPolicy, world_size: int, kept: int | None) -> BatchingPolicy:
        if not self._pipeline.splits.streaming:
            rows = self._pipeline.prepare("train")[0].epoch_rows
            keys = rows.keys_of(name, rows.of_epoch(0, 0)) if (name := key_column_of(policy)) else None
            return with_budget(policy, rows.longest, kept or budget_for_training(rows.longest, world_size, keys))
        limits = self._longest_streamed_rows()
        return with_budget(policy, limits, kept or USUAL_BUDGET) if kept or all(limits) else policy

    def _longest_streamed_rows(self) -> list[int]:
        """A stream may bring a row of ``max_length``. It is 0 where each buffer should get the budget that it needs.

        That is where there is no limit, or only a tokenizer's far one: a budget of 131,072 would fit no device.
        """
        limits = self._pipeline.limits
        return [
            0 if length is None or (name in limits.unset and length > USUAL_BUDGET) else length
            for name, length in limits.max_length.items()
        ]

    def _describe_split(self, name: SplitName) -> dict[str, Any]:
        pipeline, encoders = self._pipeline, self.context(name).encoders
        facts: dict[str, Any] = {"the tokenizer": [encoder.tokenizer.fingerprint for encoder in encoders.values()]}
        facts |= checkpoint.describe_settings(pipeline)
        facts |= facts.pop("options") | ({} if name == "predict" else {"classes": pipeline.learned.classes})
        if not (name == "train" and pipeline.splits.streaming):
            facts["the corpus"] = [prepared.split.fingerprint for prepared in pipeline.prepare(name)]
        return facts

    def _describe_data(self) -> dict[str, Any]:
        return {
            **checkpoint.describe_encoding(self._pipeline),
            "arguments": self.arguments(),
            "has_transform": self.transform is not None,
            "training": checkpoint.describe_training(self._pipeline) if self.has_split("train") else None,
            "downloads": self._pipeline.splits.downloads.state(),  # last, since the others may download
        }

    def _restore_data(self, state: dict[str, Any], *, resuming: bool) -> None:
        if resuming:
            self.adopt(state)
        else:
            self._pipeline.load_state(state)
            self._evaluated = state
            self._feeds.clear()
        checkpoint.refuse_changes(state, self._pipeline, training=resuming)

    def _comparison(self, world_size: int) -> Comparison:
        self._pipeline.splits.whole_train("A report", "give it a train split, or a sample of one, that is not streamed")
        options = self._feed_options("train", whole_number("world_size", world_size))
        # Only a feed names the file and line of a row that cannot fit.
        make_feeds(self._pipeline, "train", options, Run())
        return Comparison(self._pipeline, options.policy("train"), options.seed, world_size)

    def _log_filtered_rows(self, name: SplitName) -> None:
        self._logged.add(name)
        is_streamed = name == "train" and self._pipeline.splits.streaming  # its feed reports as it reads
        for split, selection, _ in () if is_streamed else self._pipeline.prepare(name):
            if counts := describe_counts(selection.counts):
                rows = len(selection.input_rows) + selection.dropped.total()
                log.warning("%s: of %s rows, %s", split.title, f"{rows:,}", counts)
