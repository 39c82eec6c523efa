"""What every DataModule shares: Lightning's hooks, over a pipeline and its feeds."""

import copy
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import pytorch_lightning as pl

from lightning_text_buckets.arguments import one_of, whole_number
from lightning_text_buckets.batching import BatchingPolicy, RowTooLong, describe_policy
from lightning_text_buckets.corpus.sets import NamedSets
from lightning_text_buckets.datamodules import checkpoint, hyperparameters, lightning_state
from lightning_text_buckets.datamodules.bare_loaders import BareRun
from lightning_text_buckets.datamodules.feeds import FeedOptions, make_agreed_feeds, make_feeds
from lightning_text_buckets.datamodules.lightning_state import LightningDataModule, TrainerRun
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.collator import padded_inputs
from lightning_text_buckets.loading.feed import Feed, Run
from lightning_text_buckets.loading.loader import TextLoader
from lightning_text_buckets.plain import plain
from lightning_text_buckets.prepare.extras import Extras
from lightning_text_buckets.prepare.pipeline import Pipeline
from lightning_text_buckets.prepare.splits import Splits
from lightning_text_buckets.prepare.subsets import Subsets
from lightning_text_buckets.report.compare import Comparison
from lightning_text_buckets.report.preview import preview
from lightning_text_buckets.report.report import Report
from lightning_text_buckets.states import check_version
from lightning_text_buckets.store.cache import Cache
from lightning_text_buckets.store.table import describe_counts
from lightning_text_buckets.tasks.base import SplitName, Task
from lightning_text_buckets.tokens import FieldEncoder, Tokenizer

log = logging.getLogger(__name__)

_SPLITS_OF_STAGE: dict[str | None, tuple[SplitName, ...]] = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
    None: ("train", "val", "test", "predict"),
}


class TextDataModule(LightningDataModule):
    """The base of every DataModule. A subclass only turns its arguments into a task."""

    _train_feed: Feed | None

    def __init__(
        self,
        task: Task,
        given: Mapping[SplitName, Any],
        options: FeedOptions,
        *,
        tokenizer: Any,
        header: bool | None,
        cache_dir: str | os.PathLike[str] | None,
        transform: Callable[[Batch], Any] | None,
        streaming: bool,
        extras: Extras | None = None,
        subsets: Subsets | None = None,
    ) -> None:
        """Nothing is read until something needs it. Every DataModule takes these arguments, beside its own.

        Args:
            extras: Further columns to carry into ``batch.extras`` and out beside the predictions. A mapping declares
                their types, as in ``{"price": "float"}``, for a file that has none.
            weight: The column that says how much each row weighs in the loss.
            val_fraction: The share of ``train`` to validate on instead, drawn by ``seed`` from each class.
            fold: ``(i, k)`` validates on fold ``i`` of ``k``, from 0, and trains on the others.
            train_fraction: The share of ``train`` to use, drawn by ``seed`` from each class.
            tokenizer: One for all fields, or a mapping by field. By default, a word vocabulary built from ``train``.
            batching: The policy for training; ``MaxTokens(4096)`` by default.
            eval_batching: The policy for the other splits; ``batching`` by default.
            max_length, min_length: Tokens in a field, special ones included; one number, or a mapping by field.
            overlong: What happens to a training row over ``max_length``. Other splits are always truncated.
            truncation_side: ``"left"`` keeps the end of a long text, and ``"right"`` its start; or a mapping by field.
            header: Whether files begin with column names. By default they do, unless columns are positions.
            seed: Decides the order of the batches, with the epoch.
            cache_dir: Where tokens are kept: by default ``$LTB_CACHE_DIR``, or else the user's cache folder.
            transform: Applied to each batch last.
            streaming: Whether to read ``train`` as training goes, with no pass over it first.
            buffer_size: The rows that each rank of a stream batches at a time.
            steps_per_epoch: Makes a stream endless, and cuts it into epochs of this many steps.
        """
        super().__init__()
        if options.steps_per_epoch is not None and not streaming:
            raise ValueError("steps_per_epoch needs streaming=True; otherwise use Trainer(limit_train_batches=)")
        if transform is not None and not callable(transform):
            raise ValueError(f"transform must be a function of a batch, got {transform!r}")
        extras, subsets = extras or Extras(), Subsets() if subsets is None else subsets
        if (option := subsets.holdout_option) and (given["val"] is not None or given["train"] is None or streaming):
            raise ValueError(f"{option} takes a pass over train, and goes with neither val= nor streaming")
        hyperparameters.allow_logging(options.batching, options.eval_batching)
        cache = Cache(cache_dir)
        splits = Splits(
            given, task, extras, header=header, streaming=streaming, downloads=cache.directory / "downloads"
        )
        self._text_task, self._pipeline = task, Pipeline(task, splits, tokenizer, cache, extras, subsets)
        self.transform = transform
        self._options = options
        self._found_budget: int | None = None
        self._restored: dict[str, Any] | None = None
        self._last_fit: dict[str, Any] | None = None  # its progress, until the next fit has taken that up
        self._logged: set[SplitName] = set()
        self._forget_feeds()

    @property
    def tokenizers(self) -> Mapping[str, Tokenizer]:
        """The tokenizer of each field."""
        return self._pipeline.tokenizers

    @property
    def vocab_size(self) -> int:
        """The size of the vocabulary of the text, or of the target."""
        return self.tokenizers[self._text_task.output_field].vocab_size

    @property
    def pad_id(self) -> int:
        """The padding id of the text, or of the target."""
        return self.tokenizers[self._text_task.output_field].pad_id

    def decode(self, ids: Any) -> Any:
        """Turn ids of the text, or of the target, into text without special tokens.

        One row gives one string. Several rows, or the real rows of a ``Batch``, give a list of strings.
        """
        field = self._text_task.output_field
        if isinstance(ids, Batch):
            paddings = self._text_task.collator(cast(SplitName, ids.split), self.tokenizers).paddings
            field = field if field in paddings else next(iter(paddings))  # prediction has no target
            padded = padded_inputs(ids, paddings)
            rows = zip(padded[paddings[field].ids_key][: ids.num_rows], paddings[field].real(padded), strict=False)
            return [self.tokenizers[field].decode(row[real]) for row, real in rows]
        values = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if getattr(ids, "ndim", 1) > 1 or (values and isinstance(plain(values[0]), list)):
            return [self.tokenizers[field].decode(row) for row in values]
        return self.tokenizers[field].decode(values)

    def preview(self, rows: int = 3, *, split: SplitName | None = None) -> None:
        """Print a few rows as the model gets them, from ``split`` or else the first split that there is."""
        names = _SPLITS_OF_STAGE[None]
        name: SplitName = one_of("split", split, names) if split else next(filter(self.has_split, names), names[0])
        if not self.has_split(name):
            raise ValueError(f"there is no {name} split to preview")
        feed = make_feeds(self._pipeline, name, self._feed_options(), Run())[0]
        loader = TextLoader(feed.dataset, sampler=feed, transform=self.transform)
        paddings = self._text_task.collator(name, self.tokenizers).paddings
        print(preview(loader, whole_number("rows", rows), paddings, partial(self._text_task.show, data=self)))

    @property
    def batching(self) -> BatchingPolicy:
        """The training policy, with the budget that ``BudgetFinder`` found, if it ran."""
        given: Any = self._options.policy("train")
        return given if self._found_budget is None else replace(given, max_tokens=self._found_budget)

    def report(self, world_size: int = 1) -> Report:
        """Describe the training split, and what each policy would make of it on ``world_size`` ranks."""
        return self._comparison(world_size).report()

    # For the callbacks and the commands.

    def has_split(self, name: SplitName) -> bool:
        """Whether the split was given or, for ``"val"``, is held out of ``train``."""
        return self._pipeline.has(name)

    def given_splits(self) -> Mapping[SplitName, Any]:
        """What was passed as each split."""
        return self._pipeline.splits.given

    def encoder(self, field: str) -> FieldEncoder:
        """What makes the ids of a field, and knows its special tokens."""
        return self._text_task.encoders("train", self.tokenizers)[field]

    def given_tokenizer(self, field: str) -> Any:
        """What was passed as a field's ``tokenizer``."""
        return self._pipeline.tokenizers.given(field)

    def adopt(self, state: dict[str, Any]) -> None:
        """Before a resume, read the corpus as the run that saved ``state`` did, so that a model made now fits it."""
        check_version(state, checkpoint.VERSION, "DataModule state")
        if self._pipeline.resume(state):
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
        return self._text_task.read_prediction(value, self)

    def read_scores(self, probabilities: Any) -> tuple[Any, dict[str, Any]]:
        """From a row's probability of each class to a value for ``read_prediction``, and the same by class name."""
        return self._text_task.read_scores(probabilities, self)

    @property
    def list_separator(self) -> str:
        """What stands between the items of a prediction that is a list, in a line of text."""
        return self._text_task.list_separator

    def prediction_parts(self, batch: Batch, values: list[Any]) -> list[Any]:
        """Keep what is needed of the values of a batch's real rows, until all rows of the split are predicted."""
        return self._text_task.prediction_parts(batch, values)

    def join_prediction(self, parts: list[Any]) -> Any:
        """The value for ``read_prediction``, from the parts that share a number in ``batch.indices``."""
        return self._text_task.join_prediction(parts)

    def count_input_rows(self, name: SplitName) -> int:
        """How many rows an indexed split was read as. The task may have made more of them."""
        table = self._pipeline.prepare(name)[0].selection.table
        return int(table.input_rows(np.array([len(table) - 1]))[0]) + 1

    def can_know_classes(self) -> bool:
        """Whether any classes were given or restored, or there is a training split to learn them from."""
        labels = self._text_task.labels
        return labels is None or not labels.lacks_classes or self.has_split("train")

    def describe_saving(self, world_size: int) -> str | None:
        """The report's sentence on the padding saved, without the rest of its work. None for a stream."""
        return None if self._pipeline.splits.streaming else self._comparison(world_size).saving()

    def use_budget(self, max_tokens: int | None) -> None:
        """Give loaders made from now on another ``max_tokens``, which checkpoints keep. None undoes it."""
        if max_tokens != self._found_budget:
            self._found_budget = max_tokens
            self._feeds.clear()

    def budget_holds_every_row(self, max_tokens: int) -> bool:
        """Switch to this budget, and tell whether each row of the training, validation and test splits fits in it."""
        self.use_budget(max_tokens)
        # A stream may yet bring a row of any length up to max_length.
        limits = self._text_task.limits.max_length.values() if self._pipeline.splits.streaming else ()
        if any(limit is None or limit > max_tokens for limit in limits):
            return False
        try:
            for make_loader in self.train_dataloader, self.val_dataloader, self.test_dataloader:
                make_loader()
        except ValueError as error:
            if not isinstance(error.__context__, RowTooLong):
                raise
            return False
        return True

    # Lightning's hooks.

    @property
    def trainer(self) -> pl.Trainer | None:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: pl.Trainer | None) -> None:
        self._trainer = trainer
        # With no split to validate on, Lightning would warn here of a missing step, or later of an empty loader.
        if trainer is not None and self._lacks("val") and not lightning_state.has_validation_step(trainer):
            lightning_state.forgo_validation(trainer)

    # There is no prepare_data: ranks wait on the cache's lock, and Lightning's barrier for it can hang a lone rank.

    def setup(self, stage: str | None = None) -> None:
        """Prepare and plan the splits of ``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``; or all."""
        splits = _SPLITS_OF_STAGE[one_of("stage", stage, _SPLITS_OF_STAGE)]
        if trainer := self._running_trainer():
            needed = splits[0]
            if self._lacks(needed):
                raise ValueError(f"the Trainer needs a {needed} split, and {needed}= was not given")
            if stage != "fit":
                self._feeds.pop(needed, None)
                return  # a checkpoint, read after this, may bring the tokenizer and the classes
            if self._lacks("val"):
                lightning_state.forgo_validation(trainer)
            self._restored, self._last_fit = None, self._progress()
            self._forget_feeds()
        for split in splits:
            self._feeds_of(split)

    def train_dataloader(self) -> Any:
        loaders = self._loaders("train")
        if isinstance(loaders, TextLoader) and (trainer := self._running_trainer()):
            self._train_feed = loaders.sampler
            # A second fit goes on where the first stopped. In `setup`, it is not yet known if a checkpoint comes.
            last_fit, self._last_fit = self._last_fit, None
            if last_fit and last_fit["batches"] and trainer.ckpt_path is None:
                self._resume(last_fit)
        return loaders

    def val_dataloader(self) -> Any:
        return self._loaders("val")

    def test_dataloader(self) -> Any:
        return self._loaders("test")

    def predict_dataloader(self) -> Any:
        return self._loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        """The tokenizers, the classes and the position in training, in plain values."""
        progress = self._progress()
        if progress is None and self._restored is not None:
            return self._restored
        found = {"max_tokens": self._found_budget, "for": describe_policy(self._options.policy("train"))}
        return {
            "version": checkpoint.VERSION,
            **checkpoint.describe_encoding(self._pipeline),
            "training": checkpoint.describe_training(self._pipeline) if self.has_split("train") else None,
            "found_budget": found if self._found_budget else None,
            "progress": progress,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume training from a checkpoint or, for anything else, take its tokenizers and classes."""
        check_version(state_dict, checkpoint.VERSION, "DataModule state")
        self._restored = state_dict
        resuming = self._running_trainer() is not None and self._is_fitting()
        if not resuming:
            self._pipeline.load_state(state_dict)
            self._feeds.clear()
        else:
            self.adopt(state_dict)
        checkpoint.refuse_changes(state_dict, self._pipeline, training=resuming)
        found = state_dict["found_budget"]
        if found and found["for"] == describe_policy(self._options.policy("train")):
            self.use_budget(found["max_tokens"])
        if resuming and state_dict["progress"] is not None:
            self._resume(state_dict["progress"])

    def on_exception(self, exception: BaseException) -> None:
        """Lightning loads the weights first. Where they do not fit since the data changed, say what did."""
        if self.trainer is not None and self._restored is None and isinstance(exception, RuntimeError):
            state = lightning_state.loaded_checkpoint(self.trainer).get(type(self).__qualname__)
            if state is not None and self._is_fitting():
                checkpoint.refuse_changes(state, self._pipeline, training=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_feeds": {}, "_train_feed": None, "_run": BareRun()}

    def _running_trainer(self) -> pl.Trainer | None:
        """A Trainer stays attached when it is done, but loaders that are made after that do not follow it."""
        return self.trainer if self.trainer is not None and self.trainer.state.status == "running" else None

    def _lacks(self, name: SplitName) -> bool:
        """Whether there is no such split, nor a loader for it from a subclass."""
        hook = f"{name}_dataloader"
        return not self.has_split(name) and getattr(type(self), hook) is getattr(TextDataModule, hook)

    def _is_fitting(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == "fit"

    def _forget_feeds(self) -> None:
        self._run: Run = BareRun()
        self._feeds: dict[SplitName, list[Feed]] = {}
        self._train_feed = None

    def _feed_options(self) -> FeedOptions:
        return replace(self._options, batching=self.batching)

    def _comparison(self, world_size: int) -> Comparison:
        self._pipeline.splits.whole_train("A report", "give it a train split, or a sample of one, that is not streamed")
        # Only a feed names the file and line of a row that cannot fit.
        make_feeds(self._pipeline, "train", self._feed_options(), Run())
        return Comparison(self._pipeline, self.batching, self._options.seed, world_size)

    def _feeds_of(self, name: SplitName) -> list[Feed]:
        trainer = self._running_trainer()
        if getattr(self._run, "trainer", None) is not trainer:
            self._run = BareRun() if trainer is None else TrainerRun(trainer)
            self._feeds = {}
        if name not in self._feeds:
            # All ranks ask for the splits that the Trainer is running; a callback may ask for another on one alone.
            all_ranks_ask = trainer is not None and name in _SPLITS_OF_STAGE[trainer.state.fn]
            make = make_agreed_feeds if all_ranks_ask else make_feeds
            self._feeds[name] = make(self._pipeline, name, self._feed_options(), self._run)
            if self._run.rank == 0 and name not in self._logged:
                self._log_filtered_rows(name)
        return self._feeds[name]

    def _log_filtered_rows(self, name: SplitName) -> None:
        self._logged.add(name)
        is_streamed = name == "train" and self._pipeline.splits.streaming  # its feed reports as it reads
        for split, selection, _ in () if is_streamed else self._pipeline.prepare(name):
            if counts := describe_counts(selection.counts):
                log.warning(
                    "%s: of %s rows, %s", split.title, f"{len(selection.rows) + selection.dropped.total():,}", counts
                )

    def _loaders(self, name: SplitName) -> TextLoader | list[TextLoader]:
        feeds = self._feeds_of(name)
        if not self._running_trainer():
            feeds = [copy.copy(feed) for feed in feeds]  # each loader keeps its own place
        given = self._pipeline.splits.given[name]
        set_names: Iterable[str | None] = given.corpora if isinstance(given, NamedSets) else [None] * len(feeds)
        loaders = [
            TextLoader(feed.dataset, sampler=feed, transform=self.transform, name=set_name)
            for feed, set_name in zip(feeds, set_names, strict=True)
        ]
        return loaders if isinstance(given, NamedSets) or not loaders else loaders[0]

    def _progress(self) -> dict[str, Any] | None:
        feed = self._train_feed
        if feed is not None and isinstance(feed.run, TrainerRun) and feed.run.trainer is self.trainer:
            progress = lightning_state.read_progress(feed.run.trainer, feed.earliest_step)
            return checkpoint.describe_progress(progress, feed.state_at(progress.position))
        return None

    def _resume(self, saved: Mapping[str, Any]) -> None:
        (feed,) = self._feeds_of("train")
        assert isinstance(feed.run, TrainerRun)
        feed.run.resume(checkpoint.restore_progress(saved, feed.restore(saved["loader"])))
