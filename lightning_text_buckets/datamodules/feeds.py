"""From prepared splits to the feeds of one run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_text_buckets.batching import BatchingPolicy, RowTooLong, describe_policy
from lightning_text_buckets.batching.arguments import whole_number
from lightning_text_buckets.batching.policy import BuiltInPolicy
from lightning_text_buckets.corpus.sets import Mix
from lightning_text_buckets.datamodules.checkpoint import check_ranks_agree
from lightning_text_buckets.datamodules.fields import Field
from lightning_text_buckets.datamodules.preparation import Preparation, Split, Stage
from lightning_text_buckets.loading.feed import Feed, Run
from lightning_text_buckets.loading.indexed import IndexedFeed
from lightning_text_buckets.loading.streamed import StreamedFeed
from lightning_text_buckets.loading.windows import Stream


@dataclass(frozen=True)
class FeedOptions:
    batching: BatchingPolicy
    eval_batching: BatchingPolicy | None
    seed: int
    buffer_size: int
    steps_per_epoch: int | None

    def __post_init__(self) -> None:
        for argument, policy in ("batching", self.batching), ("eval_batching", self.policy("val")):
            if isinstance(policy, type) or not callable(getattr(policy, "group", None)):
                raise ValueError(f"{argument} must be a policy such as MaxTokens(4096), got {policy!r}")
        # These go into checkpoints, where a NumPy integer could not be loaded.
        object.__setattr__(self, "seed", whole_number("seed", self.seed, 0))
        object.__setattr__(self, "buffer_size", whole_number("buffer_size", self.buffer_size, 1))
        if self.steps_per_epoch is not None:
            object.__setattr__(self, "steps_per_epoch", whole_number("steps_per_epoch", self.steps_per_epoch, 1))

    def policy(self, stage: Stage) -> BatchingPolicy:
        return self.batching if stage == "train" or self.eval_batching is None else self.eval_batching


def make_feeds(preparation: Preparation, stage: Stage, options: FeedOptions, run: Run) -> list[Feed]:
    """One feed for each loader of the stage, planned now so that a row too long is found now."""
    if stage == "train" and preparation.streaming:
        return [_streamed(preparation, options, run)] if preparation.has(stage) else []
    policy, splits = options.policy(stage), preparation.splits(stage)
    if stage == "predict" and isinstance(policy, BuiltInPolicy):
        policy = _without_targets(policy, preparation.fields)
    return [_indexed(split, policy, options.seed, run, training=stage == "train") for split in splits]


def make_agreed_feeds(preparation: Preparation, stage: Stage, options: FeedOptions, run: Run) -> list[Feed]:
    """The same, by all ranks at once: they all succeed with the same plans, or they all raise."""
    if run.world_size == 1:
        return make_feeds(preparation, stage, options, run)
    facts: dict[str, Any] = {"batching": describe_policy(options.policy(stage)), "seed": options.seed}
    with run.failing_together():
        feeds = make_feeds(preparation, stage, options, run)
        facts["the number of loaders"] = len(feeds)
        if feeds:
            encoders = preparation.layout(stage).encoders
            facts["the tokenizer"] = [encoder.tokenizer.fingerprint for encoder in encoders.values()]
            facts |= preparation.settings()
        if indexed := [feed for feed in feeds if isinstance(feed, IndexedFeed)]:
            facts["the corpus"] = [source.fingerprint for source in preparation.sources(stage)]
            facts["the planned batches"] = [feed.digest() for feed in indexed]
        if feeds and stage != "predict":
            facts |= preparation.meanings()
    check_ranks_agree(run, stage, facts)
    return feeds


def _without_targets(policy: Any, fields: Mapping[str, Field]) -> BatchingPolicy:
    """Prediction reads no target, so options that name one fall away."""
    inputs: dict[str | int, str] = {}
    for position, (name, field) in enumerate(fields.items()):
        if not field.target:
            inputs[name] = inputs[position] = name
    chosen = {option: getattr(policy, option, None) for option in ("field", "sort_by")}
    changes: dict[str, Any] = {option: inputs.get(field) for option, field in chosen.items() if field is not None}
    if budgets := getattr(policy, "per_field", None):
        changes["per_field"] = {inputs[field]: budget for field, budget in budgets if field in inputs}
    return replace(policy, **changes)


def _indexed(split: Split, policy: BatchingPolicy, seed: int, run: Run, *, training: bool) -> IndexedFeed:
    feed = IndexedFeed(split.examples, split.selection, policy, run, seed=seed, training=training)
    try:
        len(feed)
    except RowTooLong as error:
        lengths = split.examples.fields[str(error.field)].lengths
        row = split.rows[np.argmax(lengths[split.rows] == error.length)]
        raise error.at(split.source.locate(int(row))) from None
    return feed


def _streamed(preparation: Preparation, options: FeedOptions, run: Run) -> StreamedFeed:
    split = preparation.given["train"]
    if isinstance(split, Mix) and options.steps_per_epoch is None:
        raise ValueError("a streamed Mix cycles its corpora without end, so it needs steps_per_epoch")
    shares = split.shares(None) if isinstance(split, Mix) else [1.0]
    preparation.meanings()  # classes that were not given are reported now, not at the first batch
    stream = Stream(
        preparation.sources("train")[0].corpora,
        shares,
        preparation.stream_tokenizer(),
        options.batching,
        options.seed,
        options.buffer_size,
    )
    return StreamedFeed(stream, run, steps_per_epoch=options.steps_per_epoch)
