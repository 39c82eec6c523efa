"""What a DataModule keeps in a checkpoint, and what it refuses to resume from."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.corpus.sets import Mix
from lightning_text_buckets.datamodules.lightning_state import Progress
from lightning_text_buckets.loading.feed import Position
from lightning_text_buckets.prepare.pipeline import Pipeline

VERSION = 1

# Version 1 may have this among the training settings. It follows from the task, so it is not compared.
_IMPLIED_SETTING = "drop_empty"


def describe_encoding(pipeline: Pipeline) -> dict[str, Any]:
    """All that evaluation needs to encode rows as training did."""
    pipeline.learn_classes()
    if pipeline.has("train"):
        pipeline.class_weights()
    train = pipeline.splits["train"][0] if pipeline.has("train") else None
    return {"tokenizers": pipeline.tokenizers.state(train), "holdout": pipeline.holdout, **plain(pipeline.task.state())}


def describe_training(pipeline: Pipeline) -> dict[str, Any]:
    """What must stay the same for training to go on. A stream's content is checked as it is read."""
    mix = pipeline.splits.given["train"]
    corpus = None if pipeline.splits.streaming else pipeline.splits["train"][0].fingerprint
    shares = {"weights": mix.weights, "temperature": mix.temperature} if isinstance(mix, Mix) else None
    return plain({"corpus": corpus, "Mix": shares, **pipeline.settings()})


def describe_progress(progress: Progress, feed_state: dict[str, Any]) -> dict[str, Any]:
    counters = {name: getattr(progress, name) for name in ("batches", "validation_pending", "is_last_batch")}
    return plain({"loader": feed_state, "step": progress.position.step, **counters})


def restore_progress(saved: Mapping[str, Any], position: Position) -> Progress:
    """The saved progress at a position that may have moved, with the world size or the policy."""
    if saved["step"] and not position.step:
        return Progress(position, saved["batches"])
    return Progress(position, saved["batches"], saved["validation_pending"], saved["is_last_batch"])


def refuse_changes(state: Mapping[str, Any], pipeline: Pipeline, *, training: bool) -> None:
    """Raise if ids or class numbers would mean something else or, for training, if the rows have changed."""
    task, changes = pipeline.task, []
    if training and state["training"] is not None:
        saved, now = state["training"], describe_training(pipeline)
        if saved["corpus"] != now["corpus"]:
            changes.append(f"the training corpus ({pipeline.splits['train'][0].files}) or how it is read")
        changes += [
            f"{name} (it was {saved.get(name)}, and is now {now.get(name)})"
            for name in saved | now
            if name not in ("corpus", _IMPLIED_SETTING) and saved.get(name) != now.get(name)
        ]
    elif state["fields"].keys() != task.fields.keys():
        changes.append(f"the fields (they were {list(state['fields'])})")
    if not training:
        changes += _changed_templates(state.get("templates") or {}, pipeline)
    train = pipeline.splits["train"][0] if training and pipeline.has("train") else None
    changes += pipeline.tokenizers.changes(state["tokenizers"], train)
    if all(value in (None, state.get(name)) for name, value in task.outputs().items()):
        pipeline.learn_classes()  # which may be impossible, and is needless, under another task
    changes += [
        f"the {name} (pass {name}={state.get(name)!r:.200} to keep what was saved)"
        for name, value in task.outputs().items()
        if state.get(name) != value
    ]
    if changes and not training:
        raise ValueError(
            f"Since this checkpoint was saved, these have changed: {'; '.join(changes)}. Restore them or, to use the "
            "new ones, make a new DataModule, and take only the model's weights with its load_from_checkpoint."
        )
    if changes:
        raise ValueError(
            f"Since this checkpoint was saved, these have changed: {'; '.join(changes)}. Restore them or, to go on "
            "with the new ones, leave out ckpt_path and use load_from_checkpoint: on the model for its weights, and on "
            "the DataModule for its vocabulary and classes."
        )


def _changed_templates(saved: Mapping[str, Any], pipeline: Pipeline) -> Iterator[str]:
    """A template with no fixed text says that its column already holds what the checkpoint's template would add."""
    task, now = pipeline.task, plain(pipeline.task.templates()) or {}
    reads_targets = pipeline.has("train") or pipeline.has("val") or pipeline.has("test")
    for name in task.text_columns:
        if not (reads_targets or (pipeline.has("predict") and task.is_input(name))):
            continue
        was, given = saved.get(name, []), now.get(name, [])
        if any(ours != theirs and ours != ["", ""] for theirs, ours in zip_longest(was, given)):
            shown = [repr("column") if fixed is None else f"Template({'{column}'.join(fixed)!r})" for fixed in was]
            yield (
                f"the Template of {name} (pass {name}={', '.join(shown) or repr('column')} with your own columns, or "
                "Template('{column}') if a column already holds the whole text)"
            )
