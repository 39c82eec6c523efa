"""A pretrained network's weights: where they come from, which are trained, and which are saved."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.models import export, token_ids
from lightning_text_buckets.models.base_weights import FINGERPRINT, BaseWeights, completes
from lightning_text_buckets.models.precision import cast_for_export, keeping_float32
from lightning_text_buckets.models.pretrained_net import NetLoader, storable

_PREFIX = "net."  # of the network's weights among the LightningModule's


class NetWeights:
    """Makes the network of a ``HuggingFaceModel``, and keeps track of its base model and its adapters.

    Args:
        given: A name, or a ready network.
        saved: A checkpoint's ``architecture``, if its weights are about to be loaded.

    Attributes:
        options: The ``pretrained_options`` that may be saved.
        untrained: The names of the weights that are random.
        has_new_tokens: Whether a folder of adapters has brought more embeddings than the base has.
    """

    def __init__(self, loader: NetLoader, given: Any, objective: Objective, saved: Mapping[str, Any] | None) -> None:
        self._objective, self._is_new, saved = objective, saved is None, saved or {}
        self._spares = saved.get("lora_spares", self._is_new)
        self._name = self._base = getattr(given, "name_or_path", given)
        self._revision: str | None = None
        self._folder: Any = None  # of adapters, until they are loaded
        self._lora: dict[str, Any] | None = None
        self._base_weights: BaseWeights | None = None
        self._not_of_base: set[str] = set()
        self._is_ready = not isinstance(given, str)
        self._can_load_base = not self._is_ready and (self._is_new or bool(saved.get("base")))
        self.has_new_tokens, self._is_untied, own_dtype = False, False, "float32"
        if self._can_load_base:
            self._started_in = loader.folder_of(given)
            is_elsewhere = self._started_in not in ("", str(Path.cwd()))
            own_dtype = self._load(loader, str(Path(self._started_in, given)) if is_elsewhere else given, saved)
        elif not self._is_ready:
            self.net: Any = loader.build(given)
        else:
            loader.check_ready(given)
            self.net, given.config.dtype, own_dtype = given.train(), given.dtype, given.dtype
        if objective.generates and not self._is_new:
            self.net.generation_config = transformers.GenerationConfig.from_dict(saved["generation"])
        self.options = storable(loader.options)
        self._own_dtype = str(saved.get("own_dtype", own_dtype)).removeprefix("torch.")
        self._export_dtype = self._own_dtype if loader.dtype in (None, "auto") else loader.dtype
        brought: set[str] = set(self._folder.weights if self._folder else ())
        self.untrained = sorted(self._not_of_base - brought) if self._is_new else []

    def _load(self, loader: NetLoader, name: str, saved: Mapping[str, Any]) -> Any:
        """Returns the type that the model was published in."""
        config, revision, more = saved.get("model"), None, {}
        try:
            if adapters := export.adapter_config_of(name, **loader.access):
                self._folder = _needing_peft("adapter_folder").AdapterFolder(name, adapters, loader.access)
                name, revision, config = self._folder.base, self._folder.revision, config or self._folder.config
                loader.options = self._folder.loading | loader.options
            self._base, self._revision = name, loader.revision(name, revision)
            own = loader.own_config(name, self._revision)
            if (
                adapters
                and not config
                and self._objective.head
                and self._folder.head_width not in (None, own.num_labels)
            ):
                more = {"num_labels": self._folder.head_width, "ignore_mismatched_sizes": True}
            self.net, self._not_of_base = loader.load(name, self._revision, config, **more)
        except OSError as error:
            if self._is_new:
                raise
            raise OSError(
                f"The checkpoint holds only the trained weights, and its base {name} cannot be loaded. If that has "
                f"moved, pass its new place as name=, or to a command as model.name=. {error}"
            ) from error
        if adapters:
            has_more_tokens = token_ids.count_embeddings(self.net.config) > token_ids.count_embeddings(own)
            self.has_new_tokens = self._folder.make_room(self.net) or has_more_tokens
            self._is_untied = getattr(own, "tie_word_embeddings", False) and not self.net.config.tie_word_embeddings
        return own.dtype or "float32"

    def own_vocabulary(self, loader: NetLoader) -> dict[str, int]:
        """The ids that the weights know. A folder of adapters may have added tokens, or no tokenizer."""
        found = token_ids.own_vocabulary(self._name, **loader.access) if self._name != self._base else {}
        return found or (token_ids.own_vocabulary(self._base, **loader.files_of(self._revision)) if self._base else {})

    def own_file(self, loader: NetLoader, file_name: str) -> Any:
        """One of the model's JSON files, or None. A folder of adapters has those of its base, unless it has its own."""
        found = export.read_json(self._name, file_name, **loader.access) if self._name != self._base else None
        if found is None and self._base:
            return export.read_json(self._base, file_name, **loader.files_of(self._revision))
        return found

    def describe(self) -> dict[str, Any]:
        """What a checkpoint's ``architecture`` holds of the weights."""
        has_base = self._lora is not None and self._can_load_base
        return {
            "class": self._class_name,
            "options": self.options,
            "own_dtype": self._own_dtype,
            "base": {"revision": self._revision, "folder": self._started_in} if has_base else None,
            "lora_spares": self._spares,
        }

    # Training.

    def adapt(self, given: Any, outputs: nn.Module | None, has_new_tokens: bool) -> Any:
        """Add the adapters that ``given`` asks for, or those of the folder, and return their options."""
        folder, self._folder = self._folder, None
        if self._lora is not None or (folder and self._is_new and given not in (None, True)):
            raise ValueError(
                f"{self._name} holds adapters, which go on with their own options, so leave out lora=. To start from "
                "them with others, name an export that has them merged."
            )
        if folder and (self._is_new or not isinstance(given, Mapping)):
            given = folder.options
        if not given:
            return given
        lora = _needing_peft("lora")
        self._given = lora.checked_options(given, is_new=self._is_new)
        changed = [*self._head_layers, *(self._embeddings if has_new_tokens or self._is_untied else ())]
        changed_weights = {each for part in changed for each in part.parameters()}
        names = {name for name, each in self.net.named_parameters(remove_duplicate=False) if each in changed_weights}
        if self._can_load_base or self._is_ready:
            self._base_weights = BaseWeights(self.net, self._not_of_base | names)
        self._add_adapters()
        if self._is_new:
            lora.check_exportable(self.net, outputs)
            if folder:
                folder.load_into(self.net)
        if has_new_tokens:
            self.train_new_tokens()
        return self._given or True

    def _add_adapters(self) -> None:
        lora, head = _needing_peft("lora"), self._head_layers
        self._lora = lora.with_targets(self.net, self._given, head, spares=self._spares)
        self._has_spared = self._lora != lora.with_targets(self.net, self._given, head, spares=False)
        with keeping_float32(self.net, head):
            lora.add_adapters(self.net, self._lora)
        for part in head:
            part.requires_grad_(True)

    def follow(self, saved: Mapping[str, Any]) -> None:
        """A run that began with adapters on routers and towers goes on with them."""
        if self._lora is not None and self._has_spared and not saved.get("lora_spares"):
            trained = [each for each in self.net.parameters() if each.requires_grad]
            self._spares = False
            _needing_peft("lora").remove_adapters(self.net)
            self._add_adapters()
            for each in trained:
                each.requires_grad_(True)

    def train_new_tokens(self) -> None:
        """Their vectors are random. A layer under ``trainable_token_indices`` learns just the tokens that it names."""
        for layer in self._embeddings if self._lora is not None else ():
            if not hasattr(layer, "token_adapter"):
                layer.requires_grad_(True)

    def checkpoint_activations(self) -> None:
        enable = getattr(self.net, "activation_checkpointing_enable", None) or self.net.gradient_checkpointing_enable
        enable({"use_reentrant": False})
        self.net.disable_input_require_grads()  # only reentrant checkpoints need these hooks, which cannot be pickled

    def keeping_float32(self) -> AbstractContextManager[None]:
        return keeping_float32(self.net, () if self._lora is None else self._head_layers)

    def check_trainable(self, precision: str) -> None:
        if getattr(self.net, "is_quantized", False) and self._lora is None:
            raise ValueError("Quantized weights cannot be trained. Give the model lora=True.")
        trained = (
            name for name, each in self.net.named_parameters() if each.requires_grad and each.dtype is torch.half
        )
        if precision != "16-true" and (name := next(trained, None)):
            raise ValueError(
                f"{name} would be trained in float16, in which small gradients vanish. Give the model "
                "dtype='bfloat16', or dtype='float32' and the Trainer precision='16-mixed'."
            )

    @property
    def _head_layers(self) -> list[nn.Module]:
        """The layers above the body, unless they give the logits of tokens."""
        net = self.net
        if net.get_output_embeddings() is not None and not self._objective.head:
            return []
        parts = [part for part in net.children() if part is not net.base_model and net is not net.base_model]
        return [*parts, pooler] if (pooler := getattr(net.base_model, "pooler", None)) is not None else parts

    @property
    def _embeddings(self) -> list[nn.Module]:
        return list(filter(None, (self.net.get_input_embeddings(), self.net.get_output_embeddings())))

    @property
    def _class_name(self) -> str:
        return type(self.net).__name__.removeprefix("FSDP")  # fully_shard makes a subclass

    # Checkpoints.

    def without_base(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """A checkpoint's weights. Those of a ready network are all kept, unless no config could take them."""
        if self._base_weights and (self._can_load_base or getattr(self.net, "is_quantized", False)):
            return self._base_weights.left_out(self.net, weights, _PREFIX)
        return weights

    def check_base(self, own: Mapping[str, Tensor], saved: Mapping[str, Any]) -> None:
        """Raise unless the ``saved`` weights lack only some that the model has as they were in training."""
        lacking = [name for name in own if ".lora_" in name and name not in saved]
        if others := [*(name for name in saved if name not in own and name != FINGERPRINT), *lacking]:
            raise ValueError(f"The checkpoint was trained with another lora=, as its weight {others[0]!a:.200} shows")
        if not completes(own, saved):
            raise ValueError(
                f"The checkpoint holds only the trained weights, and {self._base or 'this network'} no longer has "
                "the others as they were. Pass the model that it was trained on as name=, or to a command as "
                "model.name=, with the same quantization. A model that was loaded in float16 needs that again."
            )

    # Exports.

    def merged_copy(self, weights: Mapping[str, Tensor]) -> Any:
        """A network of its own with these weights of ours, and no adapters."""
        net, dtype = self._empty_copy(), getattr(torch, self._export_dtype)
        if self._lora is None:
            net.load_state_dict(weights, assign=True)
        else:
            _needing_peft("lora").merge_adapters(net, self._lora, weights, dtype)
        net.tie_weights()
        cast_for_export(net, dtype)
        for part in filter(None, (getattr(net.config, name, None) for name in net.config.sub_configs)):
            part.dtype = dtype
        return net

    def adapter_copy(self, weights: Mapping[str, Tensor]) -> Any:
        """A network without weights, whose ``save_pretrained`` writes the adapters among these."""
        if self._base_weights:
            unchanged = set(self._base_weights.unchanged(self.net, weights))
        else:  # the checkpoint had all weights
            trained = {name for name, each in self.net.named_parameters(remove_duplicate=False) if each.requires_grad}
            unchanged = weights.keys() - trained
        base = str(Path(self._base).resolve()) if self._base and Path(self._base).is_dir() else self._base
        options = {**(self._lora or {}), "base_model_name_or_path": base, "revision": self._revision}
        write, net = _needing_peft("adapter_folder").write_adapter, self._empty_copy()
        net.save_pretrained = lambda folder: write(
            Path(folder), self.net, weights, unchanged, options, self._objective.auto_class, self._head_layers
        )
        return net

    def _empty_copy(self) -> Any:
        with torch.device("meta"):
            net = type(self.net)(copy.deepcopy(self.net.config))
        for name, buffer in self.net.named_buffers():  # some, such as RoPE's frequencies, are in no state_dict
            if name in (own := dict(net.named_buffers())) and own[name].is_meta:
                owner, _, key = name.rpartition(".")
                setattr(net.get_submodule(owner), key, buffer.detach().cpu())
        return net


def _needing_peft(module: str) -> Any:
    """peft is an extra."""
    import_module(f"{__package__}.lora")  # which says how to install it
    return import_module(f"{__package__}.{module}")
