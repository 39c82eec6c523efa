"""All that a model does differently for a task."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from torch import Tensor
from torch.nn import functional as F

from lightning_text_buckets.common.arguments import fraction, store_checked
from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.core.chunked_loss import Targets
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch, Places, widened

_PACKAGE = "lightning_text_buckets."
_BUILT_IN = _PACKAGE + "tasks"
_BY_NAME: dict[str, type["Objective"]] = {}

ReadJson = Callable[[str], Any]  # gives a pretrained model's file of that name, or None if it has none


class Network(Protocol):
    """A model as its objective sees it. Each row gets the results that it would have alone, padded or packed."""

    @property
    def training(self) -> bool: ...

    @property
    def sharing_width(self) -> int | None:
        """Up to how many tokens a sequence of rows that share prefixes is worth filling, or None if it takes none."""

    def __call__(self, **inputs: Tensor) -> Tensor:
        """The logits for other inputs than a batch's own, such as a second field's ids and mask."""

    def logits_for(self, batch: Batch) -> Tensor:
        """The logits of each row, or of each token in the shape of the batch."""

    def logits_at(self, batch: Batch, places: Places) -> Tensor:
        """The logits of only some tokens, as ``[places, vocabulary]``, which takes less work."""

    def cross_entropy_at(self, batch: Batch, places: Places, targets: Targets) -> Tensor:
        """``targets.cross_entropy`` of those logits. A language model never holds more than a chunk of them."""

    def generate_for(self, batch: Batch) -> Tensor:
        """The ids that the model writes for each row, filler included."""

    def count_at_limit(self, batch: Batch, ids: Tensor) -> int:
        """How many of these generated rows were cut off before the model had ended them."""

    def reference_for(self, batch: Batch) -> Tensor:
        """For a ``ReferenceObjective``, what it measured of each row under the reference's weights."""

    def note(self, batch: Batch, **values: Tensor) -> None:
        """In a training step, log the mean of each of these values of the rows as ``train/<name>``."""


class Results(NamedTuple):
    """What a model made of a whole split, on all ranks.

    Attributes:
        predictions, references: What ``Objective.compare`` gave for each batch, end to end.
        loss: The weighted mean over all targets.
        classes: The name of each of the model's outputs, where it has classes.
        data: The DataModule, which can decode ids and merge the parts of a row.
    """

    predictions: Any
    references: Any
    loss: float = 0.0
    classes: Sequence[str] | None = None
    data: Any = None


@dataclass(frozen=True)
class Objective:
    """A task's loss, predictions and metrics. By default it is cross-entropy on ``batch["labels"]``, with no metric.

    A subclass is a frozen dataclass whose fields are plain values. A checkpoint keeps those and the class's name.

    Attributes:
        name: How checkpoints and ``objective=`` know the class. By default it is the class's own name.
        auto_class: The class of transformers that loads a pretrained model for it.
        logits_per: What the network gives logits for: each ``"row"``, each ``"token"``, the ``"next token"`` after
            each, or each ``"target token"`` of an encoder-decoder.
        head: What the outputs mean, where the data decides that: a choice of one ``"class"``, a yes or no for each of
            the ``"classes"``, or one ``"score"``. The model then matches its head to the data, or makes a new one.
        label_keys: The keys of a batch that the loss reads, and that a pretrained network is not given.
        dropout: Whether training keeps the network's dropout.
        lr_factor: What a pretrained model's default rate, and the cap of ``LRFinder``, are multiplied by.
        learned: The fields that say what the model was trained on, and are None while that is unknown. The model
            takes them from its export, then from a checkpoint, and last from the data of each run.
        own_files: What ``export`` writes beside the files of transformers, so that a later export replaces them.
        can_be_sharded: False where ranks differ in their number of passes through the network, which FSDP forbids.
    """

    name: ClassVar[str]
    auto_class: ClassVar[str] = "AutoModel"
    logits_per: ClassVar[Literal["row", "token", "next token", "target token"]] = "token"
    head: ClassVar[Literal["class", "classes", "score"] | None] = None
    label_keys: ClassVar[tuple[str, ...]] = ("labels",)
    dropout: ClassVar[bool] = True
    lr_factor: ClassVar[float] = 1.0
    learned: ClassVar[tuple[str, ...]] = ()
    own_files: ClassVar[tuple[str, ...]] = ()
    can_be_sharded: ClassVar[bool] = True

    def logits(self, output: Any) -> Tensor:
        """The tensor to use of what a network of transformers returns."""
        return output.logits

    def loss(self, net: Network, batch: Batch) -> Tensor:
        """The loss of each row or of each label, as ``Batch.reduce`` takes them."""
        return cross_entropy(net.logits_for(batch), batch["labels"])

    def summed_loss(self, net: Network, batch: Batch) -> Tensor:
        """The loss of each real target times its weight, added up."""
        return batch.weighted_sum(self.loss(net, batch))

    def predict(self, net: Network, batch: Batch) -> Tensor:
        """What ``predict_step`` returns, with a line for each row."""
        return net.logits_for(batch).argmax(-1)

    def probabilities(self, net: Network, batch: Batch) -> Tensor:
        """What ``predict_step`` returns in its place where scores are asked for."""
        raise ValueError(f"The objective {self.name!r} has no classes to give the scores of, so leave out scores")

    def compare(self, net: Network, batch: Batch) -> tuple[Any, Any]:
        """The predictions and the references that a batch adds to the metrics, as two tensors or lists.

        By default they are the best class and the label, wherever there is a label. The network runs once for this
        and the loss.
        """
        labels = batch["labels"]
        is_scored = labels != IGNORED_LABEL if labels.ndim > 1 else batch.row_mask
        return net.logits_for(batch).argmax(-1)[is_scored], labels[is_scored]

    def evaluate(self, net: Network, batch: Batch) -> tuple[Tensor, Any, Any]:
        """``loss``, and both sides of ``compare``. Override it where those would each run the network."""
        compared = self.compare(net, batch)
        return self.loss(net, batch), *compared

    def metrics(self, results: Results) -> dict[str, Any]:
        """The scores of a whole split. Numbers are logged, and other values are kept in the model's ``details``."""
        return {}

    def check(self, classes: Sequence[str] | None) -> None:
        """As a run starts, raise for what would make ``metrics`` fail at its end."""

    def for_pretrained(self, read: ReadJson, config: Any) -> "Objective":
        """A copy with those of its ``learned`` fields that a pretrained model's own files tell."""
        return self

    def export(self, net: Any, tokenizer: Any, folder: Path) -> None:
        """Write a network of transformers and its tokenizer, which may be None. Both are copies, free to change."""
        net.save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)

    @classmethod
    def fits_config(cls, config: Any) -> bool:
        """Whether a model of ``auto_class`` with this config was trained for it, where objectives share that class."""
        return True

    @classmethod
    def fits_files(cls, read: ReadJson) -> bool:
        """Whether a model's files show that it was trained for it, whatever the class in its config."""
        return False

    # For the models and the checkpoints.

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__qualname__)
        _BY_NAME[cls.name] = cls

    @property
    def generates(self) -> bool:
        return self.logits_per in ("next token", "target token")

    @property
    def has_classes(self) -> bool:
        return self.head in ("class", "classes")

    @property
    def options(self) -> dict[str, Any]:
        return {each.name: plain(getattr(self, each.name)) for each in fields(self)}

    def describe(self) -> dict[str, Any]:
        """Plain values, which ``Objective.of`` takes."""
        return {"name": self.name, **self.options}

    def with_options(self, options: Mapping[str, Any]) -> "Objective":
        """A copy with those of the options that are its fields."""
        return replace(self, **{name: options[name] for name in self.options.keys() & options.keys()})

    @staticmethod
    def of(given: "Objective | str | Mapping[str, Any]") -> "Objective":
        """An objective from its name or its description. Neither ever causes an import, as a checkpoint may give it."""
        if isinstance(given, Objective):
            return given
        options = dict(given) if isinstance(given, Mapping) else {"name": given}
        name, known = options.pop("name", None), known_objectives()
        if name not in list(known):
            raise ValueError(
                f"The task must be one of {tuple(known)}, got {name!r}. If that is an Objective of your own, import "
                "the module that defines it first."
            )
        return known[name](**options)


@dataclass(frozen=True)
class SmoothedObjective(Objective):
    """An objective whose labels may be smoothed.

    Args:
        label_smoothing: The share of a label's probability that is spread over all classes. It applies in training
            only, so that the loss and the perplexity of evaluation stay true.
    """

    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        store_checked(self, fraction, "label_smoothing")

    def loss(self, net: Network, batch: Batch) -> Tensor:
        return cross_entropy(net.logits_for(batch), batch["labels"], self.label_smoothing * net.training)


def known_objectives() -> dict[str, type[Objective]]:
    """By name: the built-in ones, less their nameless bases, and then the user's that have been imported."""
    _import_built_in()
    own = {name: kind for name, kind in _BY_NAME.items() if not kind.__module__.startswith(_PACKAGE)}
    return {name: kind for name, kind in _BY_NAME.items() if name not in own and name != kind.__qualname__} | own


@cache
def _import_built_in() -> None:
    for folder in pkgutil.iter_modules(importlib.import_module(_BUILT_IN).__path__):
        if folder.ispkg:
            importlib.import_module(f"{_BUILT_IN}.{folder.name}.objective")


def token_losses(net: Network, batch: Batch, smoothing: float = 0.0) -> Tensor:
    """The cross-entropy of each label of a language model, in the shape of the labels, and 0 where there is none."""
    places = batch.label_places()
    losses = net.cross_entropy_at(batch, places.of_logits, Targets(places.ids, smoothing))
    return losses.new_zeros(batch["labels"].shape).index_put(places.of_labels, losses)


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """In the shape of the labels, from logits with the classes last."""
    flat = F.cross_entropy(
        widened(logits).flatten(0, -2), labels.flatten(), reduction="none", label_smoothing=smoothing
    )
    return flat.view(labels.shape)
