"""The head of a model of transformers, whose config names its classes."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from lightning_text_buckets.core.labels.classes import declared_classes
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.models.heads import UNNAMED, Head, class_key, outputs_by_name, renew_outputs

_UNNAMED_BINARY = ("LABEL_0", "LABEL_1")
_NEGATIVE = (0, -1, "false", "no", "neg", "negative", "irrelevant")
_POSITIVE = (1, "true", "yes", "pos", "positive", "relevant")


class PretrainedHead(Head):
    """Keeps the network's config in step with the classes.

    Attributes:
        positive_class: Where one logit tells two classes apart, as a reranker's does, the class of a high logit.
        awaits_classes: Whether the head is as it was downloaded, and has met no data.
    """

    positive_class: int | None = None
    awaits_classes = False

    @property
    def layer(self) -> nn.Linear:
        return self._named_layer()[1]

    @property
    def weight_name(self) -> str:
        return f"{self._named_layer()[0]}.weight"

    def read_config(self, is_trained: bool, width: int | None, head_classes: Sequence[Any] | None) -> None:
        """Take the classes of a head that was downloaded, or make a new one where it has none or another width."""
        config, objective, self.awaits_classes = self.model.net.config, self.model.objective, True
        names = [str(name) for _, name in sorted(config.id2label.items())]
        chooses_one = (objective.head, objective.logits_per) == ("class", "row")
        if is_trained and chooses_one and len(names) == 1 and width in (None, 2):
            negative, positive = _UNNAMED_BINARY
            names = [getattr(config, "negative_label", negative), positive if names == [negative] else names[0]]
            self.positive_class = 1
        if head_classes is not None:
            if not is_trained or len(given := declared_classes(head_classes)) != len(names):
                found = f"{names!s:.300}" if is_trained else "none"
                raise ValueError(f"head_classes must name each class of the trained head, which has {found}")
            names = given
        width = width or (len(names) if objective.has_classes else 1)
        if not is_trained or width != len(names):
            self.renew(width)
            self.former_classes = names if is_trained else None
        elif objective.has_classes:
            self.classes = names

    def fit_to(self, data: TextDataModule) -> None:
        """Keep the outputs of a trained head for the classes that are to be learned, or else make a new head."""
        if (names := self.classes) is None:
            self.reset(data.classes or [])
            return
        if not (data.fixed_classes or data.has_split("train")):
            scored: tuple[SplitName, ...] = ("test", "val")
            self.match(data, next(filter(data.has_split, scored), "predict"))
            return
        classes = data.classes or []
        outputs = self.outputs_of(classes, in_order=bool(data.fixed_classes))
        if len(outputs) == len(classes) and (self.positive_class is None or len(classes) == 2):
            self.former_classes = names if len(classes) < len(names) else None
            self.keep({name: outputs[name] for name in classes})
        elif len(classes) != len(names) and data.has_split("train"):
            self.reset(classes)
        else:
            raise self.mismatch(classes)

    def renew(self, width: int) -> None:
        """Give the head this many outputs, untrained and unnamed."""
        renew_outputs(self.layer, width)
        self._label([f"LABEL_{number}" for number in range(width)])
        self._note_untrained()

    def reset(self, classes: Sequence[Any]) -> None:
        self.positive_class = None
        super().reset(classes)
        self._note_untrained()

    def forget_unmatched_classes(self) -> None:
        """The head is about to change, by bare loaders or bare weights, and its names may no longer hold."""
        if self.awaits_classes:
            self.classes = None
            self.model.describe_architecture()

    def fits(self, classes: Sequence[str]) -> bool:
        return len(classes) == (self.model.net.config.num_labels if self.positive_class is None else 2)

    def name_outputs(self, classes: Sequence[str]) -> None:
        super().name_outputs(classes)
        if (positive := self.positive_class) is None:
            self._label(classes)
        else:
            self._label([classes[positive]])
            self.model.net.config.negative_label = classes[1 - positive]
        self.awaits_classes = False
        self.model.describe_architecture()

    def outputs_of(self, classes: Sequence[str], *, in_order: bool) -> dict[str, int]:
        found = super().outputs_of(classes, in_order=in_order)
        negative, positive = self.classes if self.classes and self.positive_class == 1 else (None, "")
        if len(found) < len(classes) and negative == _UNNAMED_BINARY[0]:
            return _binary_outputs(positive, classes, in_order=in_order)
        return found

    def keep(self, outputs: Mapping[str, int]) -> None:
        if self.positive_class is None:
            super().keep(outputs)
        else:
            self.positive_class = list(outputs.values()).index(self.positive_class)
            self.name_outputs(list(outputs))

    def mismatch(self, classes: Sequence[str], remedy: str | None = None) -> ValueError:
        if self.awaits_classes:
            order = "the head's order" if self.positive_class is None else "the order [negative, positive]"
            remedy = (
                f"If they are the same classes, give the model head_classes=, with the data's names in {order}. To "
                "fine-tune on other classes, give it new_head=True. With Hydra, these are options of model."
            )
        return super().mismatch(classes, remedy)

    def _named_layer(self) -> tuple[str, nn.Linear]:
        """The last linear layer that has one output for each class."""
        net = self.model.net
        layers = [(name, part) for name, part in net.named_modules() if isinstance(part, nn.Linear)]
        return [(name, layer) for name, layer in layers if layer.out_features == net.config.num_labels][-1]

    def _label(self, names: Sequence[str]) -> None:
        net = self.model.net
        net.config.id2label = dict(enumerate(names))
        net.config.label2id = {name: number for number, name in enumerate(names)}
        net.num_labels = len(names)

    def _note_untrained(self) -> None:
        self.model.untrained_weights = sorted({*self.model.untrained_weights, self.weight_name})


def _binary_outputs(positive: str, classes: Sequence[str], *, in_order: bool) -> dict[str, int]:
    """For a head of one logit that names no negative class: 1 for the class of a high logit, and 0 for the other.

    Args:
        positive: The name of the logit.
        in_order: Whether the user listed the classes, so that the second is positive where their names do not tell.
    """
    if len(classes) == 2 and not UNNAMED.fullmatch(positive) and (named := outputs_by_name([positive], classes)):
        return {name: int(name in named) for name in classes}
    found = {name: int(class_key(name) in _POSITIVE) for name in classes if class_key(name) in _NEGATIVE + _POSITIVE}
    if len(set(found.values())) == len(classes):
        return found
    return dict(zip(classes, (0, 1), strict=True)) if in_order and len(classes) == 2 else {}
