"""The DataModule for datasets of one's own."""

from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import IterableDataset

from lightning_text_buckets.batching import BatchingPolicy, Packed, RowTooLong
from lightning_text_buckets.batching.default_budget import budget_for_training, with_budget
from lightning_text_buckets.batching.mixing import EpochRows
from lightning_text_buckets.common.arguments import flag, whole_number
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.datamodules.feeds import FeedOptions
from lightning_text_buckets.datamodules.hooks import SPLITS, FeedDataModule
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.chunked import ChunkedFeed
from lightning_text_buckets.loading.dataset_source import DatasetSource, takes
from lightning_text_buckets.loading.example_sizes import ExampleSizes
from lightning_text_buckets.loading.examples import Examples
from lightning_text_buckets.loading.feed import Feed
from lightning_text_buckets.loading.indexed import IndexedFeed

PerExample: TypeAlias = Callable[[Any], Any] | Mapping[str, Any] | ArrayLike


class DatasetDataModule(FeedDataModule):
    """Any map-style datasets, batched by length, with a collate function of your own.

    Example::

        data = DatasetDataModule(clips, lengths=lambda clip: len(clip["frames"]), collate=PadCollate())

    Args:
        train, val, test, predict: Anything with ``len()`` that gives an example for each index from 0.
        lengths: A function that gives an example's length or, for several fields, a mapping or a tuple of lengths. It
            costs one pass over the dataset. Or else a mapping from split to such a function, to an array (``[rows]``
            or ``[rows, fields]``), or to a mapping from field to array. Where there is one split, its array or
            mapping may be given alone.
        check_lengths: Whether an example that comes out longer than its length is an error.
        collate: Takes a list of examples and returns a mapping, which becomes the batch's inputs. If it has a
            parameter called ``widths``, it is also given the width that was planned for each field. One called
            ``sequences`` is given a slice of the examples for each line of the batch, which ``Packed`` needs.
        targets: How many terms an example adds to the loss, as a function or by split, like ``lengths``. By default,
            and always in ``predict``, one.
        num_workers: Processes that read and collate ahead of training, for each rank. The batches stay the same.
        batching: The policy for training; ``MaxTokens()`` by default.
        eval_batching: The policy for the other splits; ``batching`` by default.
        seed: With the epoch, decides the order of the batches, and what the dataset and ``collate`` draw from the
            global generators of Python, NumPy and torch.
        transform: Applied to each batch last.
        scale_loss: Whether the loss of a training step that used neither ``loss_scale`` nor ``reduce`` is a mean,
            and so is multiplied by ``loss_scale``. By default it is, unless it is a bare sum.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        lengths: PerExample,
        collate: Callable[..., Mapping[str, Any]],
        targets: PerExample | None = None,
        num_workers: int = 0,
        check_lengths: bool = True,
        batching: BatchingPolicy | None = None,
        eval_batching: BatchingPolicy | None = None,
        seed: int = 0,
        transform: Callable[[Batch], Any] | None = None,
        scale_loss: bool | None = None,
    ) -> None:
        """Nothing is read until something needs it."""
        super().__init__(FeedOptions(batching, eval_batching, seed, scale_loss=scale_loss), transform)
        self._datasets = dict(zip(SPLITS, (train, val, test, predict), strict=True))
        names: list[SplitName] = list(filter(self.has_split, SPLITS))
        for name in names:
            _check_dataset(name, self._datasets[name])
        if not callable(collate):
            raise ValueError(f"collate must be a function of a list of examples, got {collate!r}")
        for argument, policy in ("batching", batching), ("eval_batching", eval_batching):
            _check_policy(argument, policy, collate)
        self._lengths = _by_split("lengths", lengths, names)
        labelled: list[SplitName] = [name for name in names if name != "predict"]
        self._targets = {} if targets is None else _by_split("targets", targets, labelled)
        self._collate, self._num_workers = collate, whole_number("num_workers", num_workers, 0)
        self._check_lengths = flag("check_lengths", check_lengths)
        self._sizes: dict[SplitName, ExampleSizes] = {}

    def has_split(self, name: SplitName) -> bool:
        """Whether the split was given."""
        return self._datasets[name] is not None

    def given_splits(self) -> Mapping[SplitName, Any]:
        """The dataset of each split, or None."""
        return self._datasets

    def _sizes_of(self, name: SplitName) -> ExampleSizes:
        dataset = self._datasets[name]
        if name not in self._sizes or len(self._sizes[name].lengths) != len(dataset):
            if not len(dataset):
                raise ValueError(f"{name} has no examples")
            examples = Examples(dataset, name, self._options.seed)
            lengths, targets = self._lengths[name], self._targets.get(name)
            self._sizes[name] = ExampleSizes(examples, lengths, targets, self._num_workers, check=self._check_lengths)
        return self._sizes[name]

    def _make_feeds(self, name: SplitName) -> list[Feed]:
        if not self.has_split(name):
            return []
        sizes, policy = self._sizes_of(name), self._feed_options(name).policy(name)
        static_shapes = getattr(policy, "static_shapes", False)
        source = DatasetSource(sizes, self._collate, workers=self._num_workers, static_shapes=static_shapes)
        rows = EpochRows(np.arange(len(sizes.lengths)), sizes.lengths.__getitem__, sizes.fields)
        make: Any = ChunkedFeed if name == "predict" else partial(IndexedFeed, training=name == "train")
        feed = make(source, rows, policy, self._run, seed=self._options.seed)
        try:
            len(feed)
        except RowTooLong as error:
            message = str(error.at(sizes.examples.name(error.row)))
            raise ValueError(message.replace(" (max_length)", "")) from None  # there is no such option here
        return [feed]

    def _with_default_budget(self, policy: BatchingPolicy, world_size: int, kept: int | None) -> BatchingPolicy:
        lengths = self._sizes_of("train").lengths
        return with_budget(policy, lengths, kept or budget_for_training(lengths, world_size))

    def _describe_split(self, name: SplitName) -> dict[str, Any]:
        return self._sizes_of(name).describe()

    def _describe_data(self) -> dict[str, Any]:
        return {"training": self._sizes["train"].describe() if "train" in self._sizes else None}

    def _restore_data(self, state: dict[str, Any], *, resuming: bool) -> None:
        if not resuming or state["training"] is None or not self.has_split("train"):
            return
        saved, now = state["training"], self._describe_split("train")
        if saved["rows"] != now["rows"]:
            change = f"it had {saved['rows']} examples, and now has {now['rows']}"
        elif changed := [name for name in ("lengths", "targets") if saved[name] != now[name]]:
            change = f"its examples have other {' and '.join(changed)}, or another order"
        else:
            return
        raise ValueError(
            f"Since this checkpoint was saved, the training dataset has changed: {change}. Restore it or, to go on "
            "with the new one, leave out ckpt_path and take the model's weights with its load_from_checkpoint."
        )


def _check_dataset(name: SplitName, dataset: Any) -> None:
    is_map_style = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    has_other_keys = (isinstance(dataset, Mapping) and 0 not in dataset) or hasattr(
        dataset, "to_records"
    )  # a DataFrame
    if not is_map_style or has_other_keys or isinstance(dataset, str | bytes | IterableDataset):
        raise ValueError(
            f"{name} must be one map-style dataset, with len() and an example for each index from 0, got a "
            f"{type(dataset).__name__}. Files, streams, Mix and NamedSets are for the DataModules that read text."
        )


def _check_policy(argument: str, policy: BatchingPolicy | None, collate: Callable[..., Any]) -> None:
    if isinstance(policy, Packed) and policy.width is not None and not takes(collate, "sequences"):
        raise ValueError(
            f"{argument} is Packed with a width, so collate must lay rows end to end, and needs a parameter called "
            "sequences that tells it which. For a collate function that pads, use MaxTokens."
        )
    if getattr(policy, "static_shapes", False) and not takes(collate, "widths"):
        raise ValueError(
            f"{argument} has static_shapes, so collate needs a parameter called widths, by which it is told how far "
            "to pad each field. Add one, or leave static_shapes out."
        )


def _by_split(argument: str, given: Any, names: list[SplitName]) -> dict[SplitName, Any]:
    if callable(given):
        return dict.fromkeys(names, given)
    names_a_split = isinstance(given, Mapping) and set(given) & set(SPLITS)
    if len(names) <= 1 and isinstance(given, Sized) and not (names_a_split or isinstance(given, str)):
        return dict.fromkeys(names, given)
    if not isinstance(given, Mapping) or not set(given) <= set(SPLITS):
        found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"a {type(given).__name__}"
        raise ValueError(
            f"{argument} must be a function of an example, or a mapping by split such as {{'train': array}}, "
            f"got {found}"
        )
    if missing := [name for name in names if given.get(name) is None]:
        raise ValueError(f"{argument} has nothing for {' or '.join(missing)}: give each split an array or a function")
    return {name: given[name] for name in names}
