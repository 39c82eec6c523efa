"""Gives each class the output of a classifier's head that has its name."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lightning_text_buckets.core.labels.classes import declared_classes, spelled_value
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.datamodules.base import TextDataModule

UNNAMED = re.compile(r"LABEL_(\d+)")


class Head:
    """Knows the class of each of a model's outputs, and reorders or renews the layer that gives them.

    Attributes:
        classes: The name of each output, or None while that is unknown.
        former_classes: Those of a trained head that was changed, until it is trained again.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.classes: list[str] | None = None
        self.former_classes: list[str] | None = None

    @property
    def layer(self) -> nn.Linear:
        if not isinstance(layer := getattr(self.model, "head", None), nn.Linear):
            raise ValueError(
                f"The outputs of a {type(self.model).__name__} cannot be changed, since it has no nn.Linear as its "
                f"head. Give the DataModule classes={self.classes!s:.300}."
            )
        return layer

    def fits(self, classes: Sequence[str]) -> bool:
        return len(classes) == getattr(getattr(self.model, "head", None), "out_features", len(classes))

    def name_outputs(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        sizes = {"num_classes": len(classes), "classes": list(classes)}
        self.model.hparams.update({name: value for name, value in sizes.items() if name in self.model.hparams})

    def reset(self, classes: Sequence[Any]) -> None:
        names = declared_classes(classes)
        renew_outputs(self.layer, len(names))
        self.former_classes = self.former_classes or self.classes
        self.name_outputs(names)

    def match(self, data: TextDataModule, split: SplitName) -> None:
        """Make the data and the head number their classes alike, or raise."""
        if (names := self.classes) is None:
            return
        fixed = data.fixed_classes
        if data.known_classes == names and (fixed or data.has_split("train")):
            self.name_outputs(names)
            return
        classes = fixed or data.label_names(split)
        outputs = self.outputs_of(classes, in_order=bool(fixed))
        if len(outputs) < len(classes) or (fixed and len(fixed) < len(names)):
            raise self.mismatch(classes)
        # Training keeps the data's order, so that a run resumes alike however its model is made.
        own = data.classes if len(classes) == len(names) and (fixed or split == "train") else []
        if own and set(own) == outputs.keys():
            self.keep({name: outputs[name] for name in own})
        else:
            self.name_outputs(spelled := _respelled(names, outputs))
            data.take_classes(spelled)

    def check_numbering(self, classes: Sequence[str]) -> None:
        """Raise unless labels that are numbered by ``classes`` already mean what the outputs mean."""
        if self.classes is None:
            return
        outputs = self.outputs_of(classes, in_order=True)
        if [outputs.get(name) for name in classes] != list(range(len(self.classes))):
            raise ValueError(
                f"The model's classes are {self.classes!s:.300}, but the loader numbers its labels as "
                f"{list(classes)!s:.300}. Pass the Trainer the DataModule, as datamodule=, so that they are matched."
            )

    def outputs_of(self, classes: Sequence[str], *, in_order: bool) -> dict[str, int]:
        """The output of each of these classes that has one. ``in_order`` says that the user listed them."""
        return outputs_by_name(self.classes or [], classes)

    def keep(self, outputs: Mapping[str, int]) -> None:
        """Leave the head with the output of each of these classes, in their order."""
        if (order := list(outputs.values())) != list(range(len(self.classes or ()))):
            _keep_outputs(self.layer, order)
        self.name_outputs(list(outputs))

    def mismatch(self, classes: Sequence[str], remedy: str | None = None) -> ValueError:
        names = self.classes or []
        if len(outputs_by_name(names, classes)) == len(classes):
            as_it_is = "To use the head as it is, leave out the DataModule's classes=, or list them all."
        elif all(map(str.isdigit, classes)):
            as_it_is = f"If the labels number the model's classes from 0, give the DataModule classes={names!s:.300}."
        else:
            as_it_is = "To use the head as it is, the labels must have its names."
        remedy = remedy or "To fine-tune on other classes, first call model.reset_head(data.classes)."
        return ValueError(
            f"The model's classes are {names!s:.300}, but the data's are {list(classes)!s:.300}. {as_it_is} {remedy}"
        )


def outputs_by_name(names: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """The output of each class that a head with these ``names`` has.

    ``LABEL_3`` is the class 3. Letter case counts only where it tells two names apart.
    """
    keys = [[class_key(name) for name in each] for each in (names, classes)]
    ours, theirs = keys if all(len(set(each)) == len(each) for each in keys) else (names, classes)
    outputs = {name: number for number, name in enumerate(ours)}
    return {name: outputs[key] for name, key in zip(classes, theirs, strict=True) if key in outputs}


def _respelled(names: Sequence[str], outputs: dict[str, int]) -> list[str]:
    """A head's ``names``, each as the class of its output is spelled."""
    spellings = {number: name for name, number in outputs.items()}
    if any(UNNAMED.fullmatch(names[number]) and name != names[number] for number, name in spellings.items()):
        names = [UNNAMED.sub(r"\1", name) for name in names]
    return [spellings.get(number, name) for number, name in enumerate(names)]


def _keep_outputs(layer: nn.Linear, outputs: Sequence[int]) -> None:
    """Leave a layer with these of its outputs, in this order."""
    with torch.inference_mode(False), torch.no_grad():  # the weights must stay trainable after a test
        for key, weights in list(layer.named_parameters(recurse=False)):
            if len(outputs) == layer.out_features:
                weights.copy_(weights[list(outputs)])  # in place, since an optimizer may hold them
            else:
                setattr(layer, key, nn.Parameter(weights[list(outputs)], weights.requires_grad))
    layer.out_features = len(outputs)


def renew_outputs(layer: nn.Linear, count: int) -> None:
    """Give a layer this many untrained outputs, drawn as transformers draws them."""
    _keep_outputs(layer, [0] * count)
    nn.init.normal_(layer.weight, std=0.02)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def class_key(name: str) -> int | str:
    """What is equal in two spellings of one class."""
    unnamed = UNNAMED.fullmatch(name)
    return int(unnamed[1]) if unnamed else spelled_value(name.casefold())
