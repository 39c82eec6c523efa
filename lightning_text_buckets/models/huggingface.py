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
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import Self

try:
    import transformers  # noqa: F401 - ahead of the modules that need it
except ImportError as error:
    raise ImportError("HuggingFaceModel needs transformers: pip install 'lightning-text-buckets[hf]'") from error

from lightning_text_buckets.common.arguments import flag
from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.core.chunked_loss import Targets
from lightning_text_buckets.core.objective import Objective
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.loading.batch import Batch, Places
from lightning_text_buckets.loading.host import on_all_ranks, on_host
from lightning_text_buckets.loading.leaks import PackingGuard
from lightning_text_buckets.loading.packing import PackedBatch
from lightning_text_buckets.models import export, generation as generating, packed_inputs, positions, token_ids
from lightning_text_buckets.models.base import TextModel
from lightning_text_buckets.models.base_weights import FINGERPRINT
from lightning_text_buckets.models.dropout import remove_dropout
from lightning_text_buckets.models.experts import balancing_losses
from lightning_text_buckets.models.export import objective_of
from lightning_text_buckets.models.optimization import Factory
from lightning_text_buckets.models.pretrained_head import PretrainedHead
from lightning_text_buckets.models.pretrained_net import NetLoader, describe_config, dtype_name, storable
from lightning_text_buckets.models.running import Runner
from lightning_text_buckets.models.search import check_search, count_unended
from lightning_text_buckets.models.sharding import call_as_forward, is_sharded
from lightning_text_buckets.models.shared_inputs import sharing_width
from lightning_text_buckets.models.unused_weights import allow_unused_weights
from lightning_text_buckets.models.weights import NetWeights
from lightning_text_buckets.tasks.seq2seq.metrics import TEXT_METRICS, check_text_metrics
from lightning_text_buckets.tokens.encoder import LACKS_LANGUAGES

__all__ = ["HuggingFaceModel", "objective_of"]

_EXPORTED_OPTIONS = ("num_beams", "length_penalty", "generation", "text_metrics", "bleu_tokenizer")
_MAY_NAME_EMBEDDINGS = {"target_modules", "target_parameters", "trainable_token_indices"}
_OF_GENERATED_TEXTS = re.compile("|".join([*TEXT_METRICS, "rows_at_limit"]))


class HuggingFaceModel(TextModel):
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
    _head: PretrainedHead
    _vocabulary: dict[str, int] | None  # the id of each token that the weights know; None is unknown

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
        self._encoding: export.Encoding | None = None
        self._is_downloaded = architecture is None  # and has been neither trained nor loaded since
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
                self._own_end_ids: list[int] | None = generating.all_end_ids(self.net.generation_config.eos_token_id)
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

    # Training and evaluation.

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        with balancing_losses(self.net, lambda: self._runner.withheld_mask) as losses:
            loss = super().training_step(batch, batch_idx)
        return loss + torch.stack(losses).mean() * batch.loss_scale if losses else loss

    @property
    def defers_generation(self) -> bool:
        """Whether the validations of a fit leave out the metrics of generated texts."""
        monitors = " ".join(str(getattr(each, "monitor", "")) for each in getattr(self._trainer, "callbacks", ()))
        is_wanted = self.hparams.generate_in_validation or _OF_GENERATED_TEXTS.search(monitors)
        return bool(self.objective.options.get("text_metrics")) and not is_wanted

    def _scoring_objective(self) -> Objective:
        is_deferred = self._trainer is not None and self.trainer.state.fn == "fit" and self.defers_generation
        return self.objective.with_options({"text_metrics": ()}) if is_deferred else self.objective

    # The network, as an objective sees it.

    def forward(self, *, at: Places | Tensor | None = None, targets: Targets | None = None, **inputs: Any) -> Tensor:
        """The logits: of each row for classification, of each label for seq2seq, or else of each token.

        Args:
            at: For a language model, the only places to give logits for. For a packed classifier, the place that its
                head reads in each row. ``logits_at`` and ``logits_for`` pass it.
            targets: Gives the cross-entropy of those logits in their place, for ``cross_entropy_at``.
        """
        if not torch.compiler.is_compiling():
            self._probe()
        return self._runner.run(self.net, inputs, at, targets, sharded=is_sharded(self))

    def logits_for(self, batch: Batch) -> Tensor:
        self._check(batch)
        logits, positive = self._logits(batch), self._head.positive_class
        # Beside a logit of 0, a softmax is the sigmoid, and cross-entropy is binary cross-entropy.
        return logits if positive is None else F.pad(logits, (positive, 1 - positive))

    def logits_at(self, batch: Batch, places: Places) -> Tensor:
        if self.objective.logits_per != "next token":
            return super().logits_at(batch, places)
        self._check(batch)
        return self(**batch, at=places.nonzero(as_tuple=True) if isinstance(places, Tensor) else places)

    def cross_entropy_at(self, batch: Batch, places: Places, targets: Targets) -> Tensor:
        expects_logits = type(self).forward is not HuggingFaceModel.forward or (
            self._forward_hooks and not is_sharded(self)
        )
        if expects_logits or not self.objective.generates:
            return super().cross_entropy_at(batch, places, targets)
        self._check(batch)
        return self(**batch, at=places, targets=targets)

    @property
    def sharing_width(self) -> int | None:
        return sharing_width(self.net)

    def generate_for(self, batch: Batch) -> Tensor:
        inputs = {key: (batch.prompts or batch)[key] for key in ("input_ids", "attention_mask")}
        positions.check_batch(inputs, self._runner.limits, batch.indices.tolist())
        return call_as_forward(self, "_generate", inputs)  # either this module or the network may be the sharded one

    def count_at_limit(self, batch: Batch, ids: Tensor) -> int:
        config = self._generation_config()
        limits, ends = config.max_new_tokens, config.eos_token_id
        if self._has_two_sides:
            ids = ids[..., 1:]  # the decoder's first input, which may be the end token
        else:
            lengths = (batch.prompts or batch)["attention_mask"].sum(1)[: len(ids)]
            limits = generating.room_after(lengths, limits, self._written_positions())
        is_forced = config.forced_eos_token_id is not None  # the last place then has an end token in any case
        return count_unended(ids, [ends] if isinstance(ends, int) else ends or [], limits - int(is_forced))

    @property
    def _has_two_sides(self) -> bool:
        return self.objective.logits_per == "target token"

    def _probe(self) -> None:
        if self._runner.sees_padding is None and not is_sharded(self):
            self._runner.probe(self.net)

    def _logits(self, batch: Batch) -> Tensor:
        if batch.packed and self.objective.logits_per == "row":
            return self(**batch, at=packed_inputs.read_places(self.net, batch))
        return self(**batch)

    def _check(self, batch: Batch) -> None:
        """Refuse a row that is too long, and a network that mixes packed rows."""
        positions.check_batch(batch, self._runner.limits, on_host(batch.indices))
        if isinstance(batch, PackedBatch):
            is_known = not self._packing_guard.is_new(batch)
            if not (on_all_ranks(is_known) if is_sharded(self) else is_known):
                self._packing_guard.check(self, batch, self._logits)

    def _written_positions(self) -> int | None:
        limit = self._runner.limits.get("target" if self._has_two_sides else "text")
        return limit.size if limit and limit.has_table else None

    def _generation_config(self) -> Any:
        end_ids = self._end_ids and generating.all_end_ids(self._own_end_ids, self._end_ids)
        config = generating.settings(self.net, self.hparams, self.generation_limit, end_ids)
        config.max_new_tokens = min(config.max_new_tokens, self._written_positions() or config.max_new_tokens)
        return config

    def _generate(self, inputs: dict[str, Tensor]) -> Tensor:
        config, sharded = self._generation_config(), is_sharded(self)
        if not self._has_two_sides:
            return generating.complete(self.net, inputs, config, self._written_positions(), sharded=sharded)
        inputs = positions.as_if_alone(inputs, self.net.config, self._runner.limits)
        return generating.generate(self.net, inputs, config, sharded=sharded)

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
        return describe_config(self.net.config) | {"_name_or_path": None}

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

    # Checkpoints.

    def describe_architecture(self) -> None:
        """Note in the hyperparameters all that building the model again takes."""
        configs = {"model": self.net.config}
        if self.objective.generates:
            configs["generation"] = self.net.generation_config
        self.hparams.architecture = {key: describe_config(each) for key, each in configs.items()} | {
            **self._weights.describe(),
            "classes": self.classes,
            "positive_class": self._head.positive_class,
            "vocabulary": self._vocabulary and token_ids.sample(self._vocabulary),
            "has_new_tokens": self._has_new_tokens,
            "end_ids": self._end_ids,
            "own_end_ids": self._own_end_ids,
            "tokenizer_options": self._tokenizer_options,
            "trained_on": self._trained_on,
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        # A sharded strategy and Lightning's WeightAveraging load the weights in their own way, and need them all.
        if not (is_sharded(self) or self.device_mesh is not None or "current_model_state" in checkpoint):
            checkpoint["state_dict"] = self._weights.without_base(checkpoint["state_dict"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if saved := checkpoint.get("hyper_parameters", {}).get("architecture"):
            self._read_facts(saved | {key: each for key, each in self._facts_of_data().items() if each is not None})
            if self.objective.head:
                if (width := len(saved["model"]["id2label"])) != self.net.config.num_labels:
                    self._head.renew(width)
                if self.classes:
                    self._head.name_outputs(self.classes)
            if (size := saved["model"].get("vocab_size")) != getattr(self.net.config, "vocab_size", size):
                self.net.resize_token_embeddings(size, mean_resizing=False)
            self._weights.follow(saved)
            self.describe_architecture()
        self.untrained_weights, self._is_downloaded = [], False
        super().on_load_checkpoint(checkpoint)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """The weights may be those of a checkpoint that leaves out the base's, which must then be in place."""
        if FINGERPRINT in state_dict:
            self._weights.check_base(self.state_dict(), state_dict)
        self._head.forget_unmatched_classes()
        self.untrained_weights, self._is_downloaded = [], False
        if FINGERPRINT not in state_dict:
            return super().load_state_dict(state_dict, strict, assign)
        trained = {name: each for name, each in state_dict.items() if name != FINGERPRINT}
        return super().load_state_dict(trained, False, assign)._replace(missing_keys=[])

    def _read_facts(self, architecture: Mapping[str, Any]) -> None:
        self._head.classes, self._head.positive_class = architecture.get("classes"), architecture.get("positive_class")
        self._head.awaits_classes = False
        self._vocabulary = architecture.get("vocabulary")
        self._has_new_tokens = bool(architecture.get("has_new_tokens"))
        self._end_ids: list[int] | None = architecture.get("end_ids")
        self._own_end_ids = architecture.get("own_end_ids")
        self._tokenizer_options: dict[str, Any] | None = architecture.get("tokenizer_options")
        self._trained_on: dict[str, Any] | None = architecture.get("trained_on")

    def _facts_of_data(self) -> dict[str, Any]:
        """What a checkpoint does not replace, since the DataModule that the model has met gave it."""
        return {"end_ids": self._end_ids, "tokenizer_options": self._tokenizer_options}

    # Matching the data.

    def check_lengths(self, data: TextDataModule, *splits: SplitName) -> None:
        """Refuse a row of these splits that is longer than the model's positions."""
        limits = self._runner.limits
        for split in filter(data.has_split, splits if limits else ()):
            for field, (length, locate) in data.longest_rows(split).items():
                limit = limits.get(field if self._has_two_sides else "text")
                if limit and length > limit.size:
                    limit.refuse(field, length, locate())

    def prepare_to_predict(self, data: TextDataModule) -> None:
        self._start_run(data, "predict")
        self._learn_from(data)
        self._check_trained()

    def setup(self, stage: str) -> None:
        self._probe()  # before any sharding
        # Training needs the final weights for its optimizer. Other runs wait for the checkpoint, which may bring
        # the tokenizer and the classes.
        if stage == "fit":
            if data := self._data():
                self._start_run(data)
                if self._head.awaits_classes:
                    self.match_classes(data, "train")
            self._head.forget_unmatched_classes()
            self.untrained_weights, self._is_downloaded = [], False
            self._weights.check_trainable(self.trainer.precision)
            allow_unused_weights(self.trainer, self.net)

    def on_fit_start(self) -> None:
        if data := self._data():  # only now has a checkpoint given it the limit of its run
            self.check_lengths(data, "train")
            if self.trainer.limit_val_batches:
                self.check_lengths(data, "val")
        super().on_fit_start()

    def _start_evaluation(self, split: SplitName) -> None:
        for data in self._owners_of_bare_loaders(split) or filter(None, [self._data()]):
            self._start_run(data, split)
            if not data.has_split("train"):
                self._check_trained()
        super()._start_evaluation(split)

    def _check_trained(self) -> None:
        """With nothing to train on, the model is meant to be used as it was downloaded."""
        config, name = self.net.config, self.hparams.name
        if self.untrained_weights and not self._head.former_classes:
            raise ValueError(
                f"{name} has no trained {', '.join(self.untrained_weights[:3])} for the task {self.objective.name!r}, "
                "so its results would be random. Fine-tune it first, or name a model that was trained for this task."
            )
        is_as_loaded = self._is_downloaded and self.objective.head and self._head.positive_class is None
        if is_as_loaded and getattr(config, "problem_type", None) and not self.objective.fits_config(config):
            raise ValueError(
                f"{name} was trained for {config.problem_type}, but the task is {self.objective.name!r}. Give the "
                "DataModule the model's own as task=."
            )

    def _check_vocabularies(self, data: TextDataModule) -> None:
        """Refuse a tokenizer that is not the model's, by the tokens themselves. It may have further tokens."""
        if self._vocabulary is None:
            return
        embeddings = token_ids.count_embeddings(self.net.config)
        found = {
            key: token_ids.difference(data.tokenizers[key], self._vocabulary, embeddings) for key in self._fields(data)
        }
        wrong = [(field, difference) for field, difference in found.items() if difference]
        # A model that was joined from two has a vocabulary for each side, and comes with one of them.
        if len(wrong) > hasattr(self.net.config, "decoder"):
            remedy = f"tokenizer={self.hparams.name!r}" if self._vocabulary else "the model's own as tokenizer="
            raise ValueError(
                f"The tokenizer of the {wrong[0][0]} is not that of {self.hparams.name}: {wrong[0][1]}. "
                f"Give the DataModule {remedy}."
            )

    def _start_run(self, data: TextDataModule, *splits: SplitName) -> None:
        with torch.inference_mode(False):  # new weights must stay trainable after a test
            self._match(data)
        if self._has_two_sides and "predict" in splits and data.encoder("target").lacks_languages:
            raise ValueError(LACKS_LANGUAGES)
        self.check_lengths(data, *splits)

    def _match(self, data: TextDataModule) -> None:
        """Take the data's added tokens, its pad id and its language."""
        self._check_vocabularies(data)
        fields = self._fields(data)
        for field in () if hasattr(self.net.config, "decoder") else fields:
            is_own = bool(self._vocabulary)
            self._has_new_tokens |= token_ids.add_embeddings(self.net, data.tokenizers[field], is_own=is_own)
        if self._has_new_tokens:
            self._weights.train_new_tokens()
        exported = fields[0] if self._has_two_sides else export.field_with_most_room(data.context().encoders)
        encoder = data.encoder(exported)
        self._encoding = export.Encoding(data.given_tokenizer(exported), encoder)
        self._tokenizer_options = export.tokenizer_options(encoder, getattr(data, "chat_template", None))
        self._end_ids = getattr(data, "end_ids", None)
        if data.has_split("train"):
            self._trained_on = {"data": type(data).__qualname__, "arguments": data.arguments()}
        self.hparams.pad_id = data.pad_id
        if not positions.has_pad_id(self.net.config):
            self.net.config.pad_token_id = data.pad_id
        if self._has_two_sides and not (target := data.encoder("target")).lacks_languages:
            token_ids.start_in_language(self.net, target, getattr(data, "decoder_start_id", None))
        self.describe_architecture()

    def _fields(self, data: TextDataModule) -> list[str]:
        return ["source", "target"] if self._has_two_sides else list(data.tokenizers)
