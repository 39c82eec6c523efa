"""What is known of a corpus beyond a task's options. A checkpoint keeps it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_text_buckets.common.plain import plain


@dataclass(frozen=True)
class Rules:
    """How a corpus is read and split. A new run takes the defaults, and a resumed one those that it began with.

    Attributes:
        refuse_ambiguous: Whether a file that can be read in two ways is an error, and not read in the plainer one.
        group_equal_inputs: Whether rows with equal inputs stay on one side of a validation split.
        class_names: Whether a file's own names for its class numbers are used.
        saved_lists: Whether a text such as ``('a', 'b')`` is a list of labels.
        label_masks: Whether labels beside token ids that are all 0 and 1 are a mask.
        chats_by_turn: Whether each turn of a chat is learned after its own context, and not as it stands in the whole.
        ignored_columns: The columns beside token ids or chats that are not read.
    """

    refuse_ambiguous: bool = True
    group_equal_inputs: bool = True
    class_names: bool = True
    saved_lists: bool = True
    label_masks: bool = True
    chats_by_turn: bool = True
    ignored_columns: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Learned:
    """What the training split has shown, or a checkpoint has kept of it.

    Attributes:
        classes: The name of each class number. None where there are none, and until they are known.
        numbered: Whether a user or a file listed the classes, in which case a label may also be a class's number.
        class_weights: The weights that balance the classes, by name, once they are counted.
        facts: What the task's ``learn`` returned.
        rules: How the corpus is read.
    """

    classes: list[str] | None = None
    numbered: bool = False
    class_weights: Mapping[str, float] | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    rules: Rules = field(default_factory=Rules)

    def state(self) -> dict[str, Any]:
        return plain(asdict(self))

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Learned":
        return cls(**{**state, "rules": Rules(**state["rules"])})
