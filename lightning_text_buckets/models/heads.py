"""Gives each class the output of a classifier's head that has its name."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_text_buckets.core.labels.classes import spelled_value

UNNAMED_BINARY = ("LABEL_0", "LABEL_1")

_UNNAMED = re.compile(r"LABEL_(\d+)")
_NEGATIVE = (0, -1, "false", "no", "neg", "negative", "irrelevant")
_POSITIVE = (1, "true", "yes", "pos", "positive", "relevant")


def outputs_by_name(names: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """The output of each class that a head with these ``names`` has.

    ``LABEL_3`` is the class 3. Letter case counts only where it tells two names apart.
    """
    keys = [[_key(name) for name in each] for each in (names, classes)]
    ours, theirs = keys if all(len(set(each)) == len(each) for each in keys) else (names, classes)
    outputs = {name: number for number, name in enumerate(ours)}
    return {name: outputs[key] for name, key in zip(classes, theirs, strict=True) if key in outputs}


def binary_outputs(positive: str, classes: Sequence[str], *, in_order: bool) -> dict[str, int]:
    """For a head of one logit that names no negative class: 1 for the class of a high logit, and 0 for the other.

    Args:
        positive: The name of the logit.
        in_order: Whether the user listed the classes, so that the second is positive where their names do not tell.
    """
    if len(classes) == 2 and not _UNNAMED.fullmatch(positive) and (named := outputs_by_name([positive], classes)):
        return {name: int(name in named) for name in classes}
    found = {name: int(_key(name) in _POSITIVE) for name in classes if _key(name) in _NEGATIVE + _POSITIVE}
    if len(set(found.values())) == len(classes):
        return found
    return dict(zip(classes, (0, 1), strict=True)) if in_order and len(classes) == 2 else {}


def respelled(names: Sequence[str], outputs: dict[str, int]) -> list[str]:
    """A head's ``names``, each as the class of its output is spelled."""
    spellings = {number: name for name, number in outputs.items()}
    if any(_UNNAMED.fullmatch(names[number]) and name != names[number] for number, name in spellings.items()):
        names = [_UNNAMED.sub(r"\1", name) for name in names]
    return [spellings.get(number, name) for number, name in enumerate(names)]


def keep_outputs(layer: nn.Linear, outputs: Sequence[int]) -> None:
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
    keep_outputs(layer, [0] * count)
    nn.init.normal_(layer.weight, std=0.02)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def output_layer(net: Any) -> tuple[str, nn.Linear]:
    """The layer of a transformers model that has one output for each class, and its name."""
    layers = [(name, part) for name, part in net.named_modules() if isinstance(part, nn.Linear)]
    return [(name, layer) for name, layer in layers if layer.out_features == net.config.num_labels][-1]


def output_names(config: Any) -> list[str]:
    return [str(name) for _, name in sorted(config.id2label.items())]


def name_outputs(net: Any, names: Sequence[str]) -> None:
    net.config.id2label = dict(enumerate(names))
    net.config.label2id = {name: number for number, name in enumerate(names)}
    net.num_labels = len(names)


def _key(name: str) -> int | str:
    unnamed = _UNNAMED.fullmatch(name)
    return int(unnamed[1]) if unnamed else spelled_value(name.casefold())
