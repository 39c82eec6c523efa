"""Writes and reads LoRA adapters in the form that peft does."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from lightning_text_buckets.models.base_weights import plain_name
from lightning_text_buckets.models.export import ADAPTER_WEIGHTS, PEFT_TASKS, description_of
from lightning_text_buckets.models.pretrained_net import storable

_PREFIX = "base_model.model."
_OF_ADAPTERS = re.compile(r"\.(lora_|trainable_tokens_)")
_HEAD_OUTPUTS = re.compile(r"(classifier|score|classifier\.out_proj|classification_head\.out_proj)\.weight")
_NO_OPTIONS = ("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode")


def write_adapter(
    folder: Path,
    net: Any,
    weights: Mapping[str, Tensor],
    unchanged: Collection[str],
    options: Mapping[str, Any],
    auto_class: str,
    head: Collection[nn.Module],
) -> None:
    """Write the adapters among a network's ``weights``, and every other weight that the base cannot give."""
    adapters = peft.get_peft_model_state_dict(net, dict(weights), save_embedding_layers=False)
    others = {name: each for name, each in weights.items() if name not in unchanged and not _OF_ADAPTERS.search(name)}
    outputs = net.get_output_embeddings()
    if outputs and not getattr(net.config, "tie_word_embeddings", False):  # but the base may tie them
        head = [*head, outputs]
    whole = [
        name
        for name, part in net.named_modules()
        if part in head and part.state_dict() and all(f"{name}.{key}" in others for key in part.state_dict())
    ]
    # peft finds a model's class by its task. With any but these, it would make its own choice of the head's layers.
    task = next((task for task, auto in PEFT_TASKS.items() if task.endswith("_LM") and auto == auto_class), None)
    options = {**options, "task_type": task, "modules_to_save": whole or None, "inference_mode": True}
    kind = {"base_model_class": type(net).__name__.removeprefix("FSDP"), "parent_library": "transformers"}
    peft.LoraConfig(**options).save_pretrained(str(folder), auto_mapping_dict=None if task else kind)
    copies = {_PREFIX + name: each.contiguous().clone() for name, each in (adapters | others).items()}
    save_file(copies, folder / ADAPTER_WEIGHTS, {"format": "pt"})


class AdapterFolder:
    """The adapters in a folder or on the Hub, whether this package or peft wrote them.

    Attributes:
        base, revision: The model that they were trained on.
        options: For ``LoraConfig``, less its defaults.
        config, loading: The base's config and its ``pretrained_options`` in training, where the folder tells them.
        weights: By the names that they have in the network.
    """

    def __init__(self, name: str, saved: dict[str, Any], access: Mapping[str, Any]) -> None:
        if saved.get("peft_type") != "LORA" or not saved.get("base_model_name_or_path"):
            raise ValueError(
                f"{name} holds no LoRA adapters with a named base. Merge them with peft, and save the model."
            )
        self.name, self.base, self.revision = name, saved["base_model_name_or_path"], saved.get("revision")
        self._whole = saved.pop("modules_to_save", None) or []
        defaults = peft.LoraConfig().to_dict()
        self.options = {
            key: value
            for key, value in saved.items()
            if key not in _NO_OPTIONS and (value != defaults[key] if key in defaults else value)
        } | {"target_modules": saved.get("target_modules") or []}
        description = description_of(name, **access)
        self.config: dict[str, Any] | None = description.get("config")
        self.loading = storable(description.get("pretrained_options"))
        self.loading.pop("revision", None)  # which may be a branch that has moved on
        weights = load_file(str(cached_file(name, ADAPTER_WEIGHTS, **access)))
        self.weights = {key.removeprefix(_PREFIX): each for key, each in weights.items()}

    @property
    def head_width(self) -> int | None:
        return next((len(each) for name, each in self.weights.items() if _HEAD_OUTPUTS.fullmatch(name)), None)

    def make_room(self, net: Any) -> bool:
        """Give the base the embeddings that the folder has, and tell whether it has more of them."""
        names = {part: name for name, part in net.named_modules()}
        saved = {plain_name(name): each for name, each in self.weights.items()}
        inputs, outputs = net.get_input_embeddings(), net.get_output_embeddings()
        size = len(saved.get(f"{names[inputs]}.weight", inputs.weight))
        if has_more := size > len(inputs.weight):
            net.resize_token_embeddings(size, mean_resizing=False)
        copied = [part for part in (inputs, outputs) if part and names[part].rpartition(".")[2] in self._whole]
        if copied and outputs and outputs.weight is inputs.weight and not self.options.get("ensure_weight_tying"):
            outputs = net.get_output_embeddings()  # peft trained a copy, apart from the layer that it was tied to
            outputs.weight = nn.Parameter(outputs.weight.detach().clone())
            net.config.tie_word_embeddings = net.config.get_text_config().tie_word_embeddings = False
        targets = self.options["target_modules"]
        inside = [name for name in names.values() if {*name.split(".")} & {*self._whole}]
        if inside := [name for name in inside if name.rpartition(".")[2] in targets]:  # peft gave these no adapters
            self.options["exclude_modules"] = [*self.options.get("exclude_modules", ()), *inside]
        return has_more

    def load_into(self, net: Any) -> None:
        with torch.no_grad():
            found: Any = peft.set_peft_model_state_dict(net, self.weights)
        if wrong := [*found.unexpected_keys, *(name for name in found.missing_keys if ".lora_" in name)]:
            raise ValueError(f"The adapters in {self.name} do not fit a {type(net).__name__}, as {wrong[0]} shows")
