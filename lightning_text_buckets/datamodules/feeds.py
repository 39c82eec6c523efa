"""From prepared splits to the feeds of one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lightning_text_buckets.batching import BatchingPolicy, MaxTokens, Packed, RowTooLong
from lightning_text_buckets.batching.default_budget import USUAL_BUDGET, with_budget
from lightning_text_buckets.batching.mixing import EpochRows
from lightning_text_buckets.batching.policy import BuiltInPolicy, is_policy
from lightning_text_buckets.batching.prefixes import Prefixes
from lightning_text_buckets.common.arguments import flag, store_checked, whole_number
from lightning_text_buckets.core.field import Field
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.corpus.sets import Mix
from lightning_text_buckets.datamodules.migration import migrate_stream
from lightning_text_buckets.loading.chunked import ChunkedFeed
from lightning_text_buckets.loading.feed import Feed, Run
from lightning_text_buckets.loading.indexed import IndexedFeed
from lightning_text_buckets.loading.packing import Packing
from lightning_text_buckets.loading.shares import Stream
from lightning_text_buckets.loading.sources import TableSource
from lightning_text_buckets.loading.streamed import StreamedFeed
from lightning_text_buckets.prepare.pipeline import Pipeline, PreparedSplit
from lightning_text_buckets.store.table import Selection


@dataclass(frozen=True)
class FeedOptions:
    batching: BatchingPolicy | None
    eval_batching: BatchingPolicy | None
    seed: int
    buffer_size: int = 16_384
    steps_per_epoch: int | None = None
    scale_loss: bool | None = None
    generates: bool = False  # whether the model is known to generate from the prompts of validation and test

    def __post_init__(self) -> None:
        for argument, policy in ("batching", self.policy("train")), ("eval_batching", self.policy("val")):
            if not is_policy(policy):
                raise ValueError(f"{argument} must be a policy such as MaxTokens(4096), got {policy!r}")
        store_checked(self, whole_number, "seed", 0)
        store_checked(self, whole_number, "buffer_size")
        if self.scale_loss is not None:
            store_checked(self, flag, "scale_loss")
        if self.steps_per_epoch is not None:
            store_checked(self, whole_number, "steps_per_epoch")

    def policy(self, name: SplitName) -> BatchingPolicy:
        if name != "train" and self.eval_batching is not None:
            return self.eval_batching
        if name != "train" and isinstance(self.batching, Packed) and not self.batching.share_prefixes:
            return self.batching.padded()
        return MaxTokens() if self.batching is None else self.batching


def make_feeds(pipeline: Pipeline, name: SplitName, options: FeedOptions, run: Run) -> list[Feed]:
    """One feed for each loader of the split, planned now so that a row too long is found now."""
    if name == "train" and pipeline.splits.streaming:
        return [_streamed(pipeline, options, run)] if pipeline.has(name) else []
    return indexed_feeds(pipeline, name, pipeline.prepare(name), options, run)


def indexed_feeds(
    pipeline: Pipeline, name: SplitName, prepared: Sequence[PreparedSplit], options: FeedOptions, run: Run
) -> list[Feed]:
    feeds = list[Feed]()
    for split, selection, epoch_rows in prepared:
        table, rows = selection.table, selection.rows
        policy = options.policy(name)
        if isinstance(policy, Packed) and name != "train" and _needs_padding(name, selection, policy, options):
            policy = policy.padded()
        if name == "predict" and isinstance(policy, BuiltInPolicy):
            policy = _without_targets(policy, pipeline.task.token_fields)
        collator = replace(pipeline.collator(name, split, options.seed), packing=_packing(policy, epoch_rows))
        source = TableSource(table, collator)
        if name == "predict":
            feeds.append(ChunkedFeed(source, epoch_rows, policy, run, seed=options.seed, table=table))
        else:
            feeds.append(IndexedFeed(source, epoch_rows, policy, run, seed=options.seed, training=name == "train"))
        try:
            len(feeds[-1])
        except RowTooLong as error:
            row = rows[np.argmax(table.fields[str(error.field)].lengths[rows] == error.length)]
            raise error.at(table.locate(int(row))) from None
    return feeds


def _needs_padding(name: SplitName, selection: Selection, policy: Packed, options: FeedOptions) -> bool:
    """A model generates for padded rows. And an empty row, which only training drops, has no place in a sequence."""
    has_empty = not all(column.lengths[selection.rows].all() for column in selection.table.fields.values())
    may_generate = "references" in selection.table.columns and (options.generates or not policy.share_prefixes)
    return name == "predict" or may_generate or has_empty


def _packing(policy: BatchingPolicy, rows: EpochRows | None) -> Packing | None:
    """A static batch has room for as many rows as could ever fit: the shortest or, in a stream, rows of one token."""
    if not isinstance(policy, Packed):
        return None
    packing = partial(Packing, flat=policy.width is None, shares_prefixes=policy.share_prefixes)
    if not policy.static_shapes:
        return packing(static_rows=None)
    budget = with_budget(policy, [1] if rows is None else rows.longest).max_tokens or 0
    most = budget + 1  # one more, so that `reduce` can tell a loss for each row from one for each label
    if rows is not None and not rows.varies:
        lengths = rows.longest[:, 0]
        if isinstance(prefixes := rows.keys_of(policy.key_column, rows.of_epoch(0, 0)), Prefixes):
            lengths = lengths - prefixes.stems[prefixes.ranks]
        most = int(np.searchsorted(np.sort(np.maximum(lengths, 1)).cumsum(), most))
    return packing(static_rows=most)


def _without_targets(policy: Any, fields: Mapping[str, Field]) -> BatchingPolicy:
    """Prediction reads no target, so options that name one are left out."""
    inputs: dict[str | int, str] = {}
    for position, (name, field) in enumerate(fields.items()):
        if not field.target:
            inputs[name] = inputs[position] = name
    chosen = {option: getattr(policy, option, None) for option in ("field", "sort_by")}
    changes: dict[str, Any] = {option: inputs.get(field) for option, field in chosen.items() if field is not None}
    if budgets := getattr(policy, "per_field", None):
        changes["per_field"] = {inputs[field]: budget for field, budget in budgets if field in inputs}
    return replace(policy, **changes)


def _streamed(pipeline: Pipeline, options: FeedOptions, run: Run) -> StreamedFeed:
    given = pipeline.splits.given["train"]
    if isinstance(given, Mix) and options.steps_per_epoch is None:
        raise ValueError("a streamed Mix cycles its corpora without end, so it needs steps_per_epoch")
    shares = given.shares(None) if isinstance(given, Mix) else [1.0]
    pipeline.learn_classes()  # classes and weights that were not given are reported now, not at the first batch
    pipeline.class_weights()
    (split,) = pipeline.splits["train"]
    policy = options.policy("train")
    if isinstance(policy, Packed) and policy.static_shapes and policy.width == "auto":
        # Each buffer would choose a width of its own, and any may bring a row of max_length.
        budget = policy.max_tokens or USUAL_BUDGET
        limits = [min(limit or budget, budget) for limit in pipeline.limits.max_length.values()]
        policy = replace(policy, width=tuple(limits))
    keys = partial(pipeline.row_keys, "train")
    stream = Stream(split.corpora, shares, pipeline.prepare_buffer, policy, options.seed, options.buffer_size, keys)
    collator = replace(pipeline.collator("train", split, options.seed), packing=_packing(stream.policy, None))
    return StreamedFeed(stream, collator, run, steps_per_epoch=options.steps_per_epoch, migrate=migrate_stream)
