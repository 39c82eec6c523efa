"""What a DataModule keeps in a checkpoint, and what it refuses to resume from."""

import json
from collections.abc import Mapping
from typing import Any

from lightning_text_buckets.corpus.sets import Mix
from lightning_text_buckets.datamodules.lightning_state import Progress
from lightning_text_buckets.datamodules.preparation import Preparation, Stage
from lightning_text_buckets.loading.feed import Position, Run

VERSION = 1


def plain(value: Any) -> Any:
    """A copy in JSON's types, which is all that ``torch.load(weights_only=True)`` is sure to accept."""
    return json.loads(
        json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else list(other))
    )


def describe_training(preparation: Preparation) -> dict[str, Any]:
    """What must stay the same for training to go on. A stream's content is checked as it is read."""
    corpus = None if preparation.streaming else preparation.sources("train")[0].fingerprint
    mix = preparation.given["train"]
    shares = {"weights": mix.weights, "temperature": mix.temperature} if isinstance(mix, Mix) else None
    return plain({"corpus": corpus, "Mix": shares, **preparation.settings()})


def describe_progress(progress: Progress, feed_state: dict[str, Any]) -> dict[str, Any]:
    return {
        "loader": feed_state,
        "step": progress.position.step,
        "batches": progress.batches,
        "validation_pending": progress.validation_pending,
        "is_last_batch": progress.is_last_batch,
    }


def restore_progress(saved: Mapping[str, Any], position: Position) -> Progress:
    """The saved progress at a position that may have moved, with the world size or the policy."""
    if saved["step"] and not position.step:
        return Progress(position, saved["batches"])
    return Progress(position, saved["batches"], saved["validation_pending"], saved["is_last_batch"])


def refuse_changes(state: Mapping[str, Any], preparation: Preparation, *, training: bool) -> None:
    """Raise if ids or class numbers would mean something else or, for training, if the rows have changed."""
    changes = []
    if training and state["training"] is not None:
        saved, now = state["training"], describe_training(preparation)
        if saved["corpus"] != now["corpus"]:
            names = ", ".join(corpus.name for corpus in preparation.sources("train")[0].corpora)
            changes.append(f"the training corpus ({names}) or how it is read")
        changes += [
            f"{name} (it was {saved[name]}, and is now {now.get(name)})"
            for name in saved
            if name != "corpus" and saved[name] != now.get(name)
        ]
    elif state["fields"].keys() != preparation.fields.keys():
        changes.append(f"the fields (they were {list(state['fields'])})")
    for saved in state["tokenizers"]:
        fields = [name for name in saved["fields"] if name in preparation.fields]
        if changed := [name for name in fields if preparation.tokenizers[name].fingerprint != saved["fingerprint"]]:
            was = f" (it was {saved['name']})" if saved["name"] else ""
            changes.append(f"the tokenizer of {' and '.join(changed)}{was}")
    changes += [f"the {name}" for name, value in preparation.meanings().items() if state.get(name) != value]
    if changes:
        raise ValueError(
            f"Since this checkpoint was saved, these have changed: {'; '.join(changes)}. Restore them or, to go on "
            "with the new ones, leave out ckpt_path and use load_from_checkpoint: on the model for its weights, and on "
            "the DataModule for its vocabulary and classes."
        )


def check_ranks_agree(run: Run, stage: Stage, facts: Mapping[str, Any]) -> None:
    """Ranks never tell each other their batches, so each must have all that goes into a plan the same."""
    first, *others = run.gather(plain(facts))
    for rank, theirs in enumerate(others, 1):
        if differ := [name for name in first if first[name] != theirs.get(name)]:
            raise ValueError(
                f"Ranks 0 and {rank} see different {stage} data; they differ in: {', '.join(differ)}. Every rank "
                "needs the same files, arguments and library versions, since the DataModule does the sharding."
            )
