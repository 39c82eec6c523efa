"""The model and the DataModule that a checkpoint was saved with."""

import os
import warnings
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from lightning_text_buckets import models
from lightning_text_buckets.common.checkpoint_files import is_sharded, joined_weights, load_checkpoint
from lightning_text_buckets.corpus.sources.urls import redact_urls
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.datamodules.migration import migrate
from lightning_text_buckets.inference.migration import (
    earlier_arguments,
    earlier_model_class,
    earlier_transform,
    refuse_unknown_pair,
)
from lightning_text_buckets.inference.options import (
    accepted,
    named_datamodules,
    options_that_run_code,
    refuse_other_templates,
    task_arguments,
)
from lightning_text_buckets.tokens import restore_tokenizer

_NOT_SAVED = "<not saved"  # what ltb-train puts in the place of an object
_TRUST = "If you would run a program from the checkpoint's author, pass trust_checkpoint=True."


class Checkpoint:
    """Lightning's ``load_from_checkpoint`` is not used, since it imports and calls what the file names.

    Attributes:
        data_name: The name of the DataModule's class.
        state: The DataModule's state.
        arguments: The DataModule's arguments that say how a row is encoded.
        hyperparameters: The model's.
    """

    def __init__(self, path: str | os.PathLike[str], *, trusted: bool = False) -> None:
        self._path, self._trusted = os.fspath(path), trusted
        self._saved = load_checkpoint(path, redact_urls(self._path), trusted=trusted)
        states = {name: each for name, each in self._saved.items() if isinstance(each, Mapping)}
        if (
            name := next((name for name, each in states.items() if {"tokenizers", "fields"} <= each.keys()), None)
        ) is None:
            raise ValueError(
                f"{path} has no tokenizer, since its Trainer had no text DataModule. Load the model yourself, and pass "
                "it to Predictor(model, data) with the DataModule that it was trained on."
            )
        self.data_name, self.state = name, migrate(states[name])
        self.hyperparameters = self._saved.get("hyper_parameters", {})
        self.arguments = self.state["arguments"] or earlier_arguments(self._saved, self.state)

    def data_class(self) -> Any:
        if (kind := named_datamodules().get(self.data_name)) is None:
            raise ValueError(f"{self._path} was saved with a {self.data_name} of your own. Pass one as data=.")
        return kind

    def build_data(self, kind: Any, options: Mapping[str, Any]) -> TextDataModule:
        if "text" not in options:
            refuse_unknown_pair(self._path, self._saved, self.state)
        saved = task_arguments(kind, self.arguments)
        return kind(**saved | ({} if "tokenizer" in options else {"tokenizer": self._tokenizers()}) | dict(options))

    def restore_data(self, data: TextDataModule) -> None:
        if (self.state["has_transform"] or earlier_transform(self._saved)) and data.transform is None:
            raise ValueError(f"{self._path} was trained with a transform, which no checkpoint holds. Pass transform=.")
        data.load_state_dict(self.state)
        refuse_other_templates(self.state["templates"], data, "predict")

    def model_class(self) -> Any:
        name = self._saved.get("ltb_model", {}).get("class") or earlier_model_class(self._saved)
        module, _, own = str(name).rpartition(".")
        if f"{module}.".startswith(f"{models.__name__}.") and own in (*models.__all__, "HuggingFaceModel"):
            return getattr(models, own)
        if name and self._trusted:
            return resolve_name(name)
        raise ValueError(
            f"{self._path} holds a model of your own{f', {name!a:.200}' if name else ''}. Pass its class, or an "
            f"instance to load the weights into, as model=. {_TRUST if name else ''}".strip()
        )

    def build_model(self, kind: Any, options: Mapping[str, Any]) -> Any:
        saved = {name: value for name, value in accepted(kind, self.hyperparameters).items() if name not in options}
        if missing := [
            name for name, value in saved.items() if isinstance(value, str) and value.startswith(_NOT_SAVED)
        ]:
            raise ValueError(
                f"{self._path} does not hold {missing}. Pass each by name, or a {kind.__name__} as model=."
            )
        if not self._trusted and (refused := [name for name in options_that_run_code(saved) if name != "_target_"]):
            raise ValueError(f"{self._path} sets {refused!a:.200}, which would run code. Override that. {_TRUST}")
        try:
            return kind(**saved, **options)
        except TypeError as error:
            raise TypeError(f"{error}. Pass what is missing by name, or a {kind.__name__} as model=.") from error

    def restore_model(self, model: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is what is meant
            weights = joined_weights(self._path) if is_sharded(self._path) else self._saved["state_dict"]
        checkpoint = self._saved | {"state_dict": weights}
        model.on_load_checkpoint(checkpoint)
        model.configure_model()
        model.load_state_dict(checkpoint["state_dict"])

    def _tokenizers(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for saved in self.state["tokenizers"]:
            if (tokenizer := restore_tokenizer(saved["state"])) is None:
                raise ValueError(
                    f"{self._path} was tokenized by a function, which no checkpoint holds. Pass tokenizer=."
                )
            found |= dict.fromkeys(saved["fields"], tokenizer)
        return found
