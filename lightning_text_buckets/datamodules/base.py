"""What both DataModules share: Lightning's hooks, over a preparation and its feeds."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypedDict

import pytorch_lightning as pl

from lightning_text_buckets.batching import BatchingPolicy, MaxTokens, describe_policy
from lightning_text_buckets.corpus.sets import NamedSets
from lightning_text_buckets.datamodules import checkpoint, lightning_state
from lightning_text_buckets.datamodules.feeds import FeedOptions, make_agreed_feeds, make_feeds
from lightning_text_buckets.datamodules.fields import Field, per_field
from lightning_text_buckets.datamodules.lightning_state import LightningDataModule, TrainerRun
from lightning_text_buckets.datamodules.limits import DEFAULT_MAX_LENGTH, Limits, Overlong
from lightning_text_buckets.datamodules.preparation import Preparation, Stage
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.feed import Feed, Run
from lightning_text_buckets.loading.loader import TextLoader
from lightning_text_buckets.loading.versions import check_version
from lightning_text_buckets.tokens import Cache, Tokenizer

if TYPE_CHECKING:
    from lightning_text_buckets.datamodules.report import Report

_STAGES: dict[str | None, tuple[Stage, ...]] = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
    None: ("train", "val", "test", "predict"),
}


class Options(TypedDict, total=False):
    """The keyword arguments of both DataModules. :class:`TextDataModule` describes them."""

    tokenizer: Any
    batching: BatchingPolicy | None
    eval_batching: BatchingPolicy | None
    max_length: int | Mapping[str, int | None] | None
    min_length: int | Mapping[str, int]
    overlong: Overlong
    header: bool | None
    seed: int
    cache_dir: str | os.PathLike[str] | None
    transform: Callable[[Batch], Any] | None
    streaming: bool
    buffer_size: int
    steps_per_epoch: int | None


class TextDataModule(LightningDataModule):
    """The base of both DataModules. Nothing is read until something needs it.

    Args:
        tokenizer: One for all fields, or a mapping by field. By default, a word vocabulary built from ``train``.
        batching: The policy for training; ``MaxTokens(4096)`` by default.
        eval_batching: The policy for the other splits; ``batching`` by default.
        max_length, min_length: Tokens in a field, special ones included; one number, or a mapping by field.
        overlong: What happens to a training row over ``max_length``. Other splits are always truncated.
        header: Whether files begin with column names. By default they do, unless columns are positions.
        seed: Decides the order of the batches, with the epoch.
        cache_dir: Where tokens are kept: by default ``$LTB_CACHE_DIR``, or else the user's cache folder.
        transform: Applied to each batch last.
        streaming: Whether to read ``train`` as training goes, with no pass over it first.
        buffer_size: The rows that each rank of a stream batches at a time.
        steps_per_epoch: Makes a stream endless, and cuts it into epochs of this many steps.
    """

    preparation: Preparation
    _output_field: str
    _train_feed: Feed | None

    def __init__(
        self,
        splits: Mapping[Stage, Any],
        fields: Mapping[str, Field],
        prepare: Callable[..., Preparation],
        task_limits: Mapping[str, Any],
        *,
        tokenizer: Any = None,
        batching: BatchingPolicy | None = None,
        eval_batching: BatchingPolicy | None = None,
        max_length: int | Mapping[str, int | None] | None = DEFAULT_MAX_LENGTH,
        min_length: int | Mapping[str, int] = 0,
        overlong: Overlong = "truncate",
        header: bool | None = None,
        seed: int = 0,
        cache_dir: str | os.PathLike[str] | None = None,
        transform: Callable[[Batch], Any] | None = None,
        streaming: bool = False,
        buffer_size: int = 16_384,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if steps_per_epoch is not None and not streaming:
            raise ValueError("steps_per_epoch needs streaming=True; otherwise use Trainer(limit_train_batches=)")
        if transform is not None and not callable(transform):
            raise ValueError(f"transform must be a function of a batch, got {transform!r}")
        limits = Limits(
            per_field("min_length", min_length, fields, 0),
            per_field("max_length", max_length, fields, DEFAULT_MAX_LENGTH),
            overlong,
            **task_limits,
        )
        self.preparation = prepare(
            splits,
            fields,
            tokenizer=tokenizer,
            limits=limits,
            header=header,
            cache=Cache(cache_dir),
            streaming=streaming,
        )
        self.transform = transform
        self._options = FeedOptions(
            MaxTokens(4096) if batching is None else batching,
            eval_batching,
            seed,
            buffer_size,
            steps_per_epoch,
        )
        self._found_budget: int | None = None
        self._restored: dict[str, Any] | None = None
        self._forget_feeds()

    @property
    def tokenizers(self) -> Mapping[str, Tokenizer]:
        """The tokenizer of each field."""
        return self.preparation.tokenizers

    @property
    def vocab_size(self) -> int:
        """The size of the vocabulary of the text, or of the target."""
        return self.tokenizers[self._output_field].vocab_size

    @property
    def pad_id(self) -> int:
        """The padding id of the text, or of the target."""
        return self.tokenizers[self._output_field].pad_id

    def decode(self, ids: Iterable[int]) -> str:
        """Turn one row of ids of the text, or of the target, into text without special tokens."""
        return self.tokenizers[self._output_field].decode(ids)

    @property
    def batching(self) -> BatchingPolicy:
        """The training policy, with the budget that ``BudgetFinder`` found, if it ran."""
        return self.feed_options.batching

    @property
    def feed_options(self) -> FeedOptions:
        if self._found_budget is None:
            return self._options
        given: Any = self._options.batching
        return replace(self._options, batching=replace(given, max_tokens=self._found_budget))

    def use_budget(self, max_tokens: int | None) -> None:
        """Give loaders made from now on another ``max_tokens``, which checkpoints keep. None undoes it."""
        if max_tokens != self._found_budget:
            self._found_budget = max_tokens
            self._feeds.clear()

    def report(self, world_size: int = 1) -> "Report":
        """Describe the training split, and what each policy would make of it on ``world_size`` ranks."""
        from lightning_text_buckets.datamodules.report import make_report

        return make_report(self.preparation, self.feed_options, world_size)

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
        if stage not in _STAGES:
            raise ValueError(f"stage must be one of {list(_STAGES)}, got {stage!r}")
        if trainer := self._running_trainer():
            needed = _STAGES[stage][0]
            if self._lacks(needed):
                raise ValueError(f"the Trainer needs a {needed} split, and {needed}= was not given")
            if stage != "fit":
                self._feeds.pop(needed, None)
                return  # a checkpoint, read after this, may bring the tokenizer and the classes
            if self._lacks("val"):
                lightning_state.forgo_validation(trainer)
            self._restored = None
            self._forget_feeds()
        for split in _STAGES[stage]:
            self._feeds_of(split)

    def train_dataloader(self) -> Any:
        loaders = self._loaders("train")
        if isinstance(loaders, TextLoader) and self._running_trainer():
            self._train_feed = loaders.sampler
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
        has_train = self.preparation.has("train")
        found = {"max_tokens": self._found_budget, "for": describe_policy(self._options.batching)}
        state = {
            "version": checkpoint.VERSION,
            **self.preparation.learned(),
            "training": checkpoint.describe_training(self.preparation) if has_train else None,
            "found_budget": found if self._found_budget else None,
            "progress": progress,
        }
        return checkpoint.plain(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume training from a checkpoint or, for anything else, take its tokenizers and classes."""
        check_version(state_dict, checkpoint.VERSION, "DataModule state")
        self._restored = state_dict
        resuming = self._running_trainer() is not None and self._is_fitting()
        if not resuming:
            self.preparation.adopt(state_dict)
            self._feeds.clear()
        checkpoint.refuse_changes(state_dict, self.preparation, training=resuming)
        found = state_dict["found_budget"]
        if found and found["for"] == checkpoint.plain(describe_policy(self._options.batching)):
            self.use_budget(found["max_tokens"])
        if resuming and state_dict["progress"] is not None:
            self._resume(state_dict["progress"])

    def on_exception(self, exception: BaseException) -> None:
        """Lightning loads the weights first. Where they do not fit since the data changed, say what did."""
        if self.trainer is not None and self._restored is None and isinstance(exception, RuntimeError):
            state = lightning_state.loaded_checkpoint(self.trainer).get(type(self).__qualname__)
            if state is not None and self._is_fitting():
                checkpoint.refuse_changes(state, self.preparation, training=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_feeds": {}, "_train_feed": None, "_run": Run()}

    def _running_trainer(self) -> pl.Trainer | None:
        """A Trainer stays attached when it is done, and loaders made by hand then owe it nothing."""
        return self.trainer if self.trainer is not None and self.trainer.state.status == "running" else None

    def _lacks(self, stage: Stage) -> bool:
        """Whether the stage has no split, nor a loader from a subclass."""
        hook = f"{stage}_dataloader"
        return not self.preparation.has(stage) and getattr(type(self), hook) is getattr(TextDataModule, hook)

    def _is_fitting(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == "fit"

    def _forget_feeds(self) -> None:
        self._run = Run()
        self._feeds: dict[Stage, list[Feed]] = {}
        self._train_feed = None

    def _feeds_of(self, stage: Stage) -> list[Feed]:
        trainer = self._running_trainer()
        if getattr(self._run, "trainer", None) is not trainer:
            self._run = Run() if trainer is None else TrainerRun(trainer)
            self._feeds = {}
        if stage not in self._feeds:
            # All ranks ask for the splits that the Trainer is running; a callback may ask for another on one alone.
            all_ranks_ask = trainer is not None and stage in _STAGES[trainer.state.fn]
            make = make_agreed_feeds if all_ranks_ask else make_feeds
            self._feeds[stage] = make(self.preparation, stage, self.feed_options, self._run)
            if self._run.rank == 0:
                self.preparation.log_losses(stage)
        return self._feeds[stage]

    def _loaders(self, stage: Stage) -> TextLoader | list[TextLoader]:
        feeds = self._feeds_of(stage)
        if not self._running_trainer():
            feeds = [copy.copy(feed) for feed in feeds]  # each loader keeps its own place
        given = self.preparation.given[stage]
        names: Iterable[str | None] = given.corpora if isinstance(given, NamedSets) else [None] * len(feeds)
        loaders = [
            TextLoader(feed.rows, sampler=feed, transform=self.transform, name=name)
            for feed, name in zip(feeds, names, strict=True)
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
        run = feed.run
        assert isinstance(run, TrainerRun)
        run.resumed_at = feed.restore(saved["loader"])
        lightning_state.write_progress(run.trainer, checkpoint.restore_progress(saved, run.resumed_at))
        lightning_state.restart_train_iterator(run.trainer)
