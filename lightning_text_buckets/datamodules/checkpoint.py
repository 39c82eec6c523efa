"""What a DataModule keeps in a checkpoint, and what it refuses to resume from."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any, get_args

from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.core.field import describe_field
from lightning_text_buckets.core.options import options_of, templates_of
from lightning_text_buckets.core.task import SplitName, Task
from lightning_text_buckets.corpus.sets import Mix
from lightning_text_buckets.datamodules.lightning_state import Progress
from lightning_text_buckets.loading.feed import Position
from lightning_text_buckets.prepare.pipeline import Pipeline


def describe_encoding(pipeline: Pipeline) -> dict[str, Any]:
    """All that evaluation needs to encode rows as training did."""
    pipeline.learn_classes()
    if pipeline.has("train"):
        pipeline.class_weights()
    task, train = pipeline.task, pipeline.splits["train"][0] if pipeline.has("train") else None
    return {
        "tokenizers": pipeline.tokenizers.state(train),
        "fields": plain(_fields(pipeline)),
        "templates": plain(templates_of(task)),
        "options": options_of(task),
        "label_kind": task.labelling and task.labelling.kind,
        **plain(pipeline.limits.state()),
        "learned": pipeline.context("train").learned.state(),
        "held_out": pipeline.held_out_digest(),
    }


def describe_settings(pipeline: Pipeline) -> dict[str, Any]:
    """The options that, with the corpus and the tokenizers, decide what each training row holds."""
    task = pipeline.task
    return {
        "streaming": pipeline.splits.streaming,
        **pipeline.subsets.settings(),
        "fields": _fields(pipeline),
        "templates": templates_of(task) or None,
        **pipeline.limits.settings(),
        "options": {"the kind of task": type(task).__name__, **options_of(task, "compared")},
    }


def describe_training(pipeline: Pipeline) -> dict[str, Any]:
    """What must stay the same for training to go on. A stream's content is checked as it is read."""
    mix = pipeline.splits.given["train"]
    corpus = None if pipeline.splits.streaming else pipeline.splits["train"][0].fingerprint
    shares = {"weights": mix.weights, "temperature": mix.temperature} if isinstance(mix, Mix) else None
    return plain({"corpus": corpus, "Mix": shares, **describe_settings(pipeline)})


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
        changes += _changed(saved, now, but=("corpus", "options"))
        changes += _changed(saved["options"], now["options"])
    elif state["fields"].keys() != task.token_fields.keys():
        changes.append(f"the fields (they were {list(state['fields'])})")
    if not training and (split := next(filter(pipeline.has, get_args(SplitName)), None)):
        changes += changed_templates(state["templates"], task, split)
    train = pipeline.splits["train"][0] if training and pipeline.has("train") else None
    changes += pipeline.tokenizers.changes(state["tokenizers"], train)
    if (labels := task.labelling) and labels.kind != state["label_kind"]:
        changes.append(f"the task (pass task={state['label_kind']!r} to keep what was saved)")
    if labels and (classes := state["learned"]["classes"]) != pipeline.learned.classes:
        changes.append(f"the classes (pass classes={classes!r:.200} to keep what was saved)")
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


def refuse_other_held_out_rows(state: Mapping[str, Any], pipeline: Pipeline) -> None:
    """Raise if rows that a checkpoint was trained on may be among those that are now held out to validate it."""
    saved, now = state["training"], pipeline.subsets.settings()
    if not (saved and state["progress"] and pipeline.subsets.holdout_option):
        return
    option = "fold" if saved["fold"] else "val_fraction"
    if not (was := saved[option]):
        if saved["corpus"] != pipeline.splits["train"][0].fingerprint:
            return
        remedy = "It held no rows out of train, so pass other rows as val="
    elif was == now[option] and state["held_out"] in (None, pipeline.held_out_digest()):
        return
    else:
        value = tuple(was["fold"]) if option == "fold" else was["fraction"]
        remedy = f"Pass the train= that it had, with {option}={value} and seed={was['seed']}, or other rows as val="
    raise ValueError(
        f"{pipeline.subsets.holdout_option} now holds out other rows than when this checkpoint was trained, so rows "
        f"that it has learned would be scored. {remedy}"
    )


def _fields(pipeline: Pipeline) -> dict[str, Any]:
    return {name: describe_field(field) for name, field in pipeline.task.token_fields.items()}


def _changed(saved: Mapping[str, Any], now: Mapping[str, Any], but: tuple[str, ...] = ()) -> Iterator[str]:
    """An option that only one side has was added to the task since, or is another task's."""
    for name in now:
        if name in saved and name not in but and saved[name] != now[name]:
            yield f"{name} (it was {saved[name]}, and is now {now[name]})"


def changed_templates(saved: Mapping[str, Any], task: Task, split: str) -> Iterator[str]:
    """A template with no fixed text says that its column already holds what the checkpoint's template would add."""
    now, wanted = plain(templates_of(task)), task.columns("predict" if split == "predict" else "train")
    for name in (name for name, each in wanted.items() if each.required):
        was, given = saved.get(name, []), now.get(name, [])
        if any(ours != theirs and ours != ["", ""] for theirs, ours in zip_longest(was, given)):
            shown = [repr("column") if fixed is None else f"Template({'{column}'.join(fixed)!r})" for fixed in was]
            yield (
                f"the Template of {name} (pass {name}={', '.join(shown) or repr('column')} with your own columns, or "
                "Template('{column}') if a column already holds the whole text)"
            )
