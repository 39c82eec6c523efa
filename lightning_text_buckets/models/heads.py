"""Gives each class the output of a pretrained classifier that has its name."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn


def output_layer(net: Any) -> tuple[str, nn.Linear]:
    """The layer that has one output for each class, and its name."""
    layers = [(name, part) for name, part in net.named_modules() if isinstance(part, nn.Linear)]
    return [(name, layer) for name, layer in layers if layer.out_features == net.config.num_labels][-1]


def output_names(config: Any) -> list[str]:
    return [str(name) for _, name in sorted(config.id2label.items())]


def name_outputs(config: Any, names: Sequence[str]) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}


def outputs_by_name(names: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """The output of each class that the head has. Letter case counts only where it tells two names apart."""
    folded = [[name.casefold() for name in each] for each in (names, classes)]
    ours, theirs = folded if all(len(set(each)) == len(each) for each in folded) else (names, classes)
    outputs = {name: number for number, name in enumerate(ours)}
    return {name: outputs[key] for name, key in zip(classes, theirs, strict=True) if key in outputs}


def match_head(net: Any, names: Sequence[str], classes: Sequence[str]) -> None:
    """Put a trained head's outputs, which are called ``names``, in the order of ``classes``."""
    found = outputs_by_name(names, classes)
    if len(found) < len(classes) and all(map(str.isdigit, classes)):
        found = {}  # one side may count from 0 and the other from 1, and then equal names are other classes
    spare = [number for number in range(len(names)) if number not in found.values()]
    guessed = dict(zip((name for name in classes if name not in found), spare, strict=False))
    if any(names[number] != f"LABEL_{name}" for name, number in guessed.items()):
        pairs = ", ".join(f"{name!r} as {names[number]!r}" for name, number in guessed.items())
        warnings.warn(
            f"The model's trained head has other names than the data's classes, so it takes {pairs:.300}. If that is "
            "wrong and the head is not trained anew, give the DataModule classes= in the order of the head.",
            stacklevel=2,
        )
    elif spare and not guessed:
        warnings.warn(
            f"The data lacks the model's classes {[names[number] for number in spare]!s:.300}, so they are never "
            "predicted. To keep them, list them in the DataModule's classes=.",
            stacklevel=2,
        )
    outputs = found | guessed
    order = [outputs[name] for name in classes]
    if order != list(range(len(names))):
        layer = output_layer(net)[1]
        for key, weights in list(layer.named_parameters(recurse=False)):
            setattr(layer, key, nn.Parameter(weights.detach()[order], weights.requires_grad))
        layer.out_features = net.num_labels = len(order)
