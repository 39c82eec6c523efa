"""A pretrained Hugging Face model, for any of the text DataModules. Needs the ``hf`` extra."""

import copy
import inspect
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from typing_extensions import Self

try:
    import transformers  # noqa: F401 - ahead of the modules that need it
except ImportError as error:
    raise ImportError("HuggingFaceModel needs transformers: pip install 'lightning-text-buckets[hf]'") from error

from lightning_text_buckets.common.arguments import flag
from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.loading.leaks import PackingGuard
from lightning_text_buckets.models import export, generation as generating, positions
from lightning_text_buckets.models.dropout import remove_dropout
from lightning_text_buckets.models.export import objective_of
from lightning_text_buckets.models.optimization import Factory
from lightning_text_buckets.models.pretrained_head import PretrainedHead
from lightning_text_buckets.models.pretrained_matching import PretrainedMatching
from lightning_text_buckets.models.pretrained_net import NetLoader, describe_config, dtype_name, storable
from lightning_text_buckets.models.running import Runner
from lightning_text_buckets.models.search import check_search
from lightning_text_buckets.models.sharding import is_sharded
from lightning_text_buckets.models.weights import NetWeights
from lightning_text_buckets.tasks.seq2seq.metrics import TEXT_METRICS, check_text_metrics

__all__ = ["HuggingFaceModel", "objective_of"]

_EXPORTED_OPTIONS = ("num_beams", "length_penalty", "generation", "text_metrics", "bleu_tokenizer")
_MAY_NAME_EMBEDDINGS = {"target_modules", "target_parameters", "trainable_token_indices"}


class HuggingFaceModel(PretrainedMatching):
    """Fine-tunes a model of transformers for the objective of any text DataModule.

    Example::

        data = ClassificationDataModule("train.csv", tokenizer="distilbert/distilbert-base-uncased")
        model = HuggingFaceModel.from_data(data, "distilbert/distilbert-base-uncased")

    ``from_data``, and each run of a Trainer that has the DataModule, match the model to the data's tokenizer and
    classes, or refuse them. Before its first step on packed rows, it makes sure that they cannot see each other.

    Args:
        name: A Hub name, a model's folder, a folder of LoRA adapters, or a network that you have made.
        task: The name of a built-in objective, where no ``objective`` is given.
        objective: What the model learns: an ``Objective``, or the name of one. ``from_data`` takes the data's.
        num_classes: The width of the classification head, which is new unless it has that width. By default, its own.
        head_classes: The data's name for each class of the pretrained head, in the order of the head.
        new_head: Whether to train a new output layer, in place of one that the model has.
        pad_id: The tokenizer's. It follows a generated row, and stands in where the model has none.
        max_new_tokens, num_beams, length_penalty, text_metrics, bleu_tokenizer: As for ``TransformerSeq2Seq``.
        generation: Further options of transformers' ``GenerationConfig``. The model's own are not used.
        generate_in_validation: With False, the validations of a fit generate only for a callback's monitor.
        lora: True, or options of peft's ``LoraConfig``, to train adapters in place of all weights.
        dtype: The type that the weights are loaded in: ``"float32"`` by default, ``"bfloat16"``, ``"float16"``, or
            ``"auto"`` for the model's own. Adapters stay in float32.
        gradient_checkpointing: Whether to compute each layer again in the backward pass, which saves memory.
        pretrained_options: Further options of ``from_pretrained``, such as ``revision`` or ``quantization_config``.
        attn_implementation: As transformers takes it, such as ``"eager"`` or ``"flash_attention_2"``.
        architecture: Filled in for checkpoints. Without LoRA they then load with no download.

    Attributes:
        untrained_weights: The names of those that the download lacked or that were renewed, until they are trained.
    """

    default_lr = 5e-5
    is_pretrained = True  # tells LRFinder so, also where a checkpoint brings the weights

    def __init__(
        self,
        name: str | os.PathLike[str] | nn.Module,
        *,
        task: str = "multiclass",
        objective: Objective | str | Mapping[str, Any] | None = None,
        num_classes: int | None = None,
        head_classes: Sequence[Any] | None = None,
        new_head: bool = False,
        pad_id: int | None = None,
        max_new_tokens: int | None = None,
        num_beams: int = 1,
        length_penalty: float = 1.0,
        generation: Mapping[str, Any] | None = None,
        text_metrics: Sequence[str] = TEXT_METRICS,
        bleu_tokenizer: str | None = None,
        generate_in_validation: bool = True,
        lora: bool | Mapping[str, Any] | None = None,
        dtype: str | torch.dtype | None = None,
        gradient_checkpointing: bool = False,
        pretrained_options: Mapping[str, Any] | None = None,
        attn_implementation: str | None = None,
        label_smoothing: float = 0.0,
        optimizer: Factory = None,
        scheduler: Factory = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        architecture: dict[str, Any] | None = None,
    ) -> None:
        check_search(max_new_tokens, num_beams, length_penalty)
        check_text_metrics(text_metrics, bleu_tokenizer)
        generating.check_options(generation)
        scoring: dict[str, Any] = {} if tuple(text_metrics) == TEXT_METRICS else {"text_metrics": text_metrics}
        scoring |= {"bleu_tokenizer": bleu_tokenizer} if bleu_tokenizer else {}
        objective = Objective.of(objective or task).with_options(scoring)
        super().__init__(None, objective, label_smoothing, optimizer, scheduler, lr, weight_decay)
        ready: Any = name if isinstance(name, nn.Module) else None
        name = os.fspath(getattr(ready, "name_or_path", "") if isinstance(name, nn.Module) else name)
        task, lora, dtype = objective.name, True if lora == {} else lora, dtype_name(dtype)
        loader = NetLoader(objective.auto_class, dtype, attn_implementation, pretrained_options, architecture or {})
        self._stored = {"name": name, "dtype": dtype, "pretrained_options": storable(loader.options)}
        self.save_hyperparameters(ignore=["head_classes", "new_head"])  # the architecture has what came of them
        self._head = PretrainedHead(self)
        self._packing_guard = PackingGuard()
        self._encoding = None
        self._is_downloaded = architecture is None
        self._read_facts(architecture or {})
        self._weights = NetWeights(loader, ready or name, objective, architecture)
        self.net, self.untrained_weights = self._weights.net, self._weights.untrained
        self._has_new_tokens |= self._weights.has_new_tokens
        if not positions.has_pad_id(self.net.config):
            self.net.config.pad_token_id = pad_id
        self._runner = Runner(self.net, objective)
        self._adapt(lora)
        if architecture is None:
            if objective.head:
                is_trained = self._head.weight_name not in self.untrained_weights and not new_head
                self._head.read_config(is_trained, num_classes, head_classes)
            if objective.generates:  # such as the one after a call of a tool, which the data may never show
                self._own_end_ids = generating.all_end_ids(self.net.generation_config.eos_token_id)
            self._vocabulary = self._weights.own_vocabulary(loader)
            if objective.learned:
                self.objective = self.objective.for_pretrained(partial(self._weights.own_file, loader), self.net.config)
                unknown = [field for field in objective.learned if self.objective.options[field] is None]
                described = export.description_of(name, **loader.access).get("objective", {}) if name else {}
                self._take_learned({field: described.get(field, getattr(type(objective), field)) for field in unknown})
        if flag("gradient_checkpointing", gradient_checkpointing):
            self._weights.checkpoint_activations()
        self.describe_architecture()

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **options: Any) -> Self:
        """Lightning's, but of a checkpoint's ``pretrained_options`` it takes only those that are harmless."""
        options.setdefault("pretrained_options", None)  # the architecture has the harmless ones
        return super().load_from_checkpoint(*args, **options)

    @classmethod
    def from_data(cls, data: TextDataModule, name: str | os.PathLike[str] | nn.Module, **options: Any) -> Self:
        """A model for the objective of ``data``, whose tokenizer must be the model's own.

        An option that is a field of the objective goes to that.
        """
        own = cls._objective_of(data, None, "one of the text DataModules")
        objective, arguments = Objective.of(options.pop("objective", None) or own), inspect.signature(cls).parameters
        fields = objective.options.keys() - arguments.keys() - inspect.signature(HuggingFaceModel).parameters.keys()
        objective = objective.with_options({field: options.pop(field) for field in fields & options.keys()})
        # A subclass that was written for task= alone need not know of objective=.
        is_named = objective == Objective.of(objective.name) if objective.name == own.name else False
        options |= {"task": objective.name} if is_named else {"objective": objective}
        options.setdefault("pad_id", data.pad_id)
        # Adapters may go on the embeddings, and so must wait until those have the data's added tokens.
        lora = options.get("lora")
        waits = isinstance(lora, Mapping) and lora.keys() & _MAY_NAME_EMBEDDINGS and not options.get("architecture")
        if waits:
            del options["lora"]
        model = cls(name, **options)
        if objective.has_classes and options.get("architecture") is None:
            model._head.fit_to(data)
        model._follow_targets(data)
        model._match(data)
        if waits:
            model._adapt(lora)
            model.describe_architecture()
        return model

    def _adapt(self, lora: bool | Mapping[str, Any] | None) -> None:
        outputs = self._head.layer if self.objective.head else None
        self.hparams.lora = self._hparams_initial["lora"] = self._weights.adapt(lora, outputs, self._has_new_tokens)
        if not self.objective.dropout:
            remove_dropout(self.net)

    def _plain_hyperparameters(self) -> dict[str, Any]:
        return super()._plain_hyperparameters() | self._stored

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Lightning's ``bf16-true`` casts the model with this. FSDP and DeepSpeed need one type for all weights."""
        strategy = type(getattr(self._trainer, "strategy", None)).__name__
        is_uniform = is_sharded(self) or re.search("FSDP|DeepSpeed", strategy)
        with nullcontext() if is_uniform else self._weights.keeping_float32():
            return super().to(*args, **kwargs)

    # The reference of a ReferenceObjective.

    @property
    def may_be_own_reference(self) -> bool:
        name = self.hparams.name
        trained_for = export.description_of(name).get("objective", {}).get("name") if name else None
        return self._is_downloaded and trained_for != self.objective.name

    def with_weights_of(self, name: str, data: TextDataModule) -> "HuggingFaceModel":
        options = {key: self.hparams[key] for key in ("dtype", "attn_implementation")}
        options["pretrained_options"] = self._weights.options if name == self.hparams.name else None
        return HuggingFaceModel.from_data(data, name, objective=self.objective, **options)

    def describe_network(self) -> Any:
        return describe_config(self.net.config) | {
            "_name_or_path": None,
            "attention": self.net.config._attn_implementation,
        }

    # Exporting.

    @property
    def exports(self) -> dict[str, Callable[..., None]]:
        """The folders that ``ltb-train`` leaves, each with the method that writes it."""
        model = {} if getattr(self.net, "is_quantized", False) else {"model": self.save_pretrained}
        return model | ({"adapter": self.save_adapter} if self.hparams.lora else {})

    def save_pretrained(self, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
        """Write the weights, the class names and the tokenizer, as ``transformers.pipeline`` loads them.

        The export is whole or absent. Adapters are merged into its weights, which have the type that was given as
        ``dtype``, or else the model's own. Under DDP or ``fully_shard``, call this on every rank.

        Args:
            tokenizer: One of transformers, in place of the data's. With False, the export has none.
        """
        if getattr(self.net, "is_quantized", False):
            raise ValueError("Adapters cannot be merged into quantized weights. Call save_adapter instead.")
        self._export(Path(folder), tokenizer, self._weights.merged_copy)

    def save_adapter(self, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
        """Write the adapters and all else that was trained, as peft loads them. Call it as ``save_pretrained``."""
        if not self.hparams.lora:
            raise ValueError("The model has no adapters, since it was made without lora=. Call save_pretrained.")
        self._export(Path(folder), tokenizer, self._weights.adapter_copy, has_config=False)

    def _export(self, folder: Path, tokenizer: Any, make_copy: Callable[..., Any], *, has_config: bool = True) -> None:
        tokenizer = self.export_tokenizer() if tokenizer is None else copy.deepcopy(tokenizer)
        weights = export.whole_weights(self.net)
        if self.global_rank:
            return
        net, options = make_copy(weights), {}
        if self.objective.generates:
            own, ours = self.net.generation_config, self._generation_config()
            net.generation_config = generating.for_export(own, ours, self.hparams)
            options = {name: self.hparams[name] for name in _EXPORTED_OPTIONS}
            options["max_new_tokens"] = self.generation_limit
        if tokenizer is not False and self._tokenizer_options is not None:
            export.set_options(tokenizer, self._tokenizer_options, keeps_limit=self.objective.generates)
        description = {"version": 1, "objective": self.objective.describe(), "model": options}
        description |= self._trained_on or {"data": None}
        with export.replacing(folder) as new:
            self.objective.export(net, None if tokenizer is False else tokenizer, new)
            if not has_config:  # beside a config.json, transformers would look for a whole model
                description["config"] = describe_config(net.config) | {"_name_or_path": ""}
                description["pretrained_options"] = self._weights.options
            (new / export.DESCRIPTION).write_text(json.dumps(plain(description), indent=2))

    def export_tokenizer(self) -> Any:
        """The tokenizer that ``save_pretrained`` writes. It raises where there is none, so ask before training."""
        if self._encoding is None and self._has_new_tokens:
            reason = "only the DataModule has the tokens that were added. First test or predict with the DataModule"
        elif (tokenizer := export.find_tokenizer(self._encoding, self.hparams.name)) is not None:
            return tokenizer
        else:
            reason = f"neither the data nor {self.hparams.name} has one of transformers. Give the DataModule one"
        raise ValueError(
            f"The export would have no tokenizer, since {reason}, or pass save_pretrained a tokenizer=, which may be "
            "False. With ltb-train, export=false leaves out the export."
        )
