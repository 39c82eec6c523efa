"""What every DataModule shares: Lightning's hooks, over the feeds of its splits."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl

from lightning_text_buckets.batching import BatchingPolicy, RowTooLong, describe_policy
from lightning_text_buckets.batching.default_budget import lacks_budget, with_budget
from lightning_text_buckets.common.arguments import one_of
from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.corpus.sets import NamedSets
from lightning_text_buckets.datamodules import checkpoint, hyperparameters, lightning_state
from lightning_text_buckets.datamodules.bare_loaders import BareRun
from lightning_text_buckets.datamodules.feeds import FeedOptions
from lightning_text_buckets.datamodules.lightning_state import LightningDataModule, TrainerRun
from lightning_text_buckets.datamodules.migration import VERSION, migrate
from lightning_text_buckets.datamodules.stepping.watcher import WatchedRun
from lightning_text_buckets.datamodules.waiting import waiting_for_all
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.feed import Feed, Run
from lightning_text_buckets.loading.indexed import IndexedFeed
from lightning_text_buckets.loading.loader import TextLoader

SPLITS: tuple[SplitName, ...] = ("train", "val", "test", "predict")
SPLITS_OF_STAGE: dict[str | None, tuple[SplitName, ...]] = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
    None: SPLITS,
}


class FeedDataModule(LightningDataModule, ABC):
    """Turns feeds into loaders, and keeps the position in training. A subclass says what the feeds are."""

    _train_feed: Feed | None

    def __init__(self, options: FeedOptions, transform: Callable[[Batch], Any] | None) -> None:
        super().__init__()
        if transform is not None and not callable(transform):
            raise ValueError(f"transform must be a function of a batch, got {transform!r}")
        hyperparameters.allow_logging(options.batching, options.eval_batching)
        self.transform = transform
        self._options = options
        self._found_budget: int | None = None
        self._kept_budget: int | None = None  # what a resumed run took by default
        self._restored: dict[str, Any] | None = None
        self._last_fit: dict[str, Any] | None = None  # its progress, until the next fit has taken that up
        self._forget_feeds()

    @abstractmethod
    def has_split(self, name: SplitName) -> bool:
        """Whether there is such a split."""

    @abstractmethod
    def given_splits(self) -> Mapping[SplitName, Any]:
        """What was passed as each split."""

    @abstractmethod
    def _make_feeds(self, name: SplitName) -> list[Feed]:
        """One feed for each loader of the split, for ``self._run``."""

    @abstractmethod
    def _with_default_budget(self, policy: BatchingPolicy, world_size: int, kept: int | None) -> BatchingPolicy:
        """The training policy with the budget that a checkpoint ``kept``, or else with one that suits the rows."""

    @abstractmethod
    def _describe_split(self, name: SplitName) -> dict[str, Any]:
        """What all ranks must agree on, under the names that an error gives where they do not."""

    @abstractmethod
    def _describe_data(self) -> dict[str, Any]:
        """What a checkpoint keeps beside the position in training."""

    @abstractmethod
    def _restore_data(self, state: dict[str, Any], *, resuming: bool) -> None:
        """Take what ``_describe_data`` saved, and raise if the data no longer fits it."""

    @property
    def batching(self) -> BatchingPolicy:
        """The training policy with the budget in use: the one given, ``BudgetFinder``'s, or one to suit the rows."""
        return self._feed_options("train").policy("train")

    @property
    def given_batching(self) -> BatchingPolicy:
        """The training policy, without a budget that was found or chosen for it."""
        return self._options.policy("train")

    def use_batching(self, policy: BatchingPolicy) -> None:
        """Give loaders made from now on another training policy. The limits of the rows stay as they are."""
        self._options = replace(self._options, batching=policy)
        self._feeds.clear()

    def use_budget(self, max_tokens: int | None) -> None:
        """Give loaders made from now on another ``max_tokens``, which checkpoints keep. None undoes it."""
        if max_tokens != self._found_budget:
            self._found_budget = max_tokens
            self._feeds.clear()

    def budget_holds_every_row(self, max_tokens: int) -> bool:
        """Switch to this budget, and tell whether each row of the training, validation and test splits fits in it."""
        self.use_budget(max_tokens)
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
        if trainer is not None:
            hyperparameters.redact(self)
        # With no split to validate on, Lightning would warn here of a missing step, or later of an empty loader.
        if trainer is not None and self._lacks("val") and not lightning_state.has_validation_step(trainer):
            lightning_state.forgo_validation(trainer)

    # There is no prepare_data: the ranks share the cache's units, and Lightning's barrier for it can hang a lone rank.

    def setup(self, stage: str | None = None) -> None:
        """Prepare and plan the splits of ``"fit"``, ``"validate"``, ``"test"`` or ``"predict"``; or all."""
        splits = SPLITS_OF_STAGE[one_of("stage", stage, SPLITS_OF_STAGE)]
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
        """The position in training, and what is known of the data, such as its tokenizers, in plain values."""
        progress = self._progress()
        if progress is None and self._restored is not None:
            return self._restored
        found = {"max_tokens": self._found_budget, "for": describe_policy(self.given_batching)}
        return {
            "version": VERSION,
            **self._describe_data(),
            "found_budget": found if self._found_budget else None,
            "default_budget": self._default_budget() if progress else None,
            "progress": progress,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume training from a checkpoint or, for anything else, take what it knows of the data."""
        self._restored = state_dict = migrate(state_dict)
        resuming = self._running_trainer() is not None and self._is_fitting()
        self._restore_data(state_dict, resuming=resuming)
        found, given = state_dict["found_budget"], self.given_batching
        if found and found["for"] in (describe_policy(given), describe_policy(with_budget(given, []))):
            self.use_budget(found["max_tokens"])
        if resuming and state_dict["progress"] is not None:
            if lacks_budget(given):
                self._kept_budget = state_dict["default_budget"]
                self._feeds.pop("train", None)
            self._resume(state_dict["progress"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_feeds": {}, "_train_feed": None, "_run": BareRun()}

    def _running_trainer(self) -> pl.Trainer | None:
        """A Trainer stays attached when it is done, but loaders that are made after that do not follow it."""
        return self.trainer if self.trainer is not None and self.trainer.state.status == "running" else None

    def _lacks(self, name: SplitName) -> bool:
        """Whether there is no such split, nor a loader for it from a subclass."""
        hook = f"{name}_dataloader"
        return not self.has_split(name) and getattr(type(self), hook) is getattr(FeedDataModule, hook)

    def _is_fitting(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == "fit"

    def _forget_feeds(self) -> None:
        self._run: Run = BareRun()
        self._feeds: dict[SplitName, list[Feed]] = {}
        self._train_feed = None

    def _feed_options(self, name: SplitName, world_size: int | None = None) -> FeedOptions:
        """Evaluation shares a budget that was found, but not one that only serves to give training more steps."""
        policy: Any = self.given_batching
        if self._found_budget is not None:
            policy = replace(policy, max_tokens=self._found_budget)
        elif name == "train" and lacks_budget(policy) and self.has_split(name):
            policy = self._with_default_budget(policy, world_size or self._run.world_size, self._kept_budget)
        return replace(self._options, batching=policy)

    def _default_budget(self) -> int | None:
        return getattr(self.batching, "max_tokens", None) if lacks_budget(self.given_batching) else None

    def _feeds_of(self, name: SplitName) -> list[Feed]:
        trainer = self._running_trainer()
        if getattr(self._run, "trainer", None) is not trainer:
            self._run = BareRun() if trainer is None else WatchedRun(trainer)
            self._feeds = {}
        if name not in self._feeds:
            # All ranks ask for the splits that the Trainer is running; a callback may ask for another on one alone.
            all_ranks_ask = trainer is not None and name in SPLITS_OF_STAGE[trainer.state.fn]
            together = all_ranks_ask and self._run.processes > 1
            self._feeds[name] = self._make_agreed_feeds(name) if together else self._make_feeds(name)
        return self._feeds[name]

    def _make_agreed_feeds(self, name: SplitName) -> list[Feed]:
        """All ranks succeed with the same plans, or they all raise."""
        with self._run.failing_together(), waiting_for_all():
            options = self._feed_options(name)  # a default budget reads the corpus
            facts: dict[str, Any] = {"batching": describe_policy(options.policy(name)), "seed": options.seed}
            feeds = self._make_feeds(name)
            facts["the number of loaders"] = len(feeds)
            if feeds:
                facts |= self._describe_split(name)
            if indexed := [feed for feed in feeds if isinstance(feed, IndexedFeed)]:
                facts["the planned batches"] = [feed.digest() for feed in indexed]
        first, *others = self._run.gather_from_processes(plain(facts))
        for rank, theirs in enumerate(others, 1):
            if differ := [fact for fact in first if first[fact] != theirs.get(fact)]:
                raise ValueError(
                    f"Ranks 0 and {rank} see different {name} data; they differ in: {', '.join(differ)}. Every rank "
                    "needs the same files, arguments and library versions, since the DataModule does the sharding."
                )
        return feeds

    def _loaders(self, name: SplitName) -> TextLoader | list[TextLoader]:
        feeds = self._feeds_of(name)
        if not self._running_trainer():
            feeds = [copy.copy(feed) for feed in feeds]  # each loader keeps its own place
        given = self.given_splits()[name]
        set_names: Iterable[str | None] = given.corpora if isinstance(given, NamedSets) else [None] * len(feeds)
        scale_loss = self._options.scale_loss
        loaders = [
            TextLoader(feed.dataset, sampler=feed, transform=self.transform, name=set_name, scale_loss=scale_loss)
            for feed, set_name in zip(feeds, set_names, strict=True)
        ]
        for loader in loaders:
            vars(loader)["datamodule"] = self  # for a model that is given the loader alone
        return loaders if isinstance(given, NamedSets) or not loaders else loaders[0]

    def _progress(self) -> dict[str, Any] | None:
        feed = self._train_feed
        if feed is not None and isinstance(feed.run, TrainerRun) and feed.run.trainer is self.trainer:
            if lightning_state.loaded_checkpoint(feed.run.trainer):  # the counters are yet to be restored from it
                return None
            progress = lightning_state.read_progress(feed.run.trainer, feed.earliest_step)
            return checkpoint.describe_progress(progress, feed.state_at(progress.position))
        return None

    def _resume(self, saved: Mapping[str, Any]) -> None:
        (feed,) = self._feeds_of("train")
        assert isinstance(feed.run, TrainerRun)
        feed.run.resume(checkpoint.restore_progress(saved, feed.restore(saved["loader"])))
