"""A pretrained Hugging Face model, for any of the text DataModules. Needs the ``hf`` extra."""

import copy
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Self

try:
    import transformers
except ImportError as error:
    raise ImportError("HuggingFaceModel needs transformers: pip install 'lightning-text-buckets[hf]'") from error

from lightning_text_buckets.arguments import one_of
from lightning_text_buckets.datamodules.causal_lm import CausalLMDataModule
from lightning_text_buckets.datamodules.classification import ClassificationDataModule
from lightning_text_buckets.datamodules.seq2seq import Seq2SeqDataModule
from lightning_text_buckets.datamodules.token_classification import TokenClassificationDataModule
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch
from lightning_text_buckets.loading.leaks import PackingGuard
from lightning_text_buckets.loading.packing import PackedBatch
from lightning_text_buckets.models import export, generation as generating, heads, packed_inputs, positions, token_ids
from lightning_text_buckets.models.base import ReferenceModel
from lightning_text_buckets.models.classifying import ClassTask
from lightning_text_buckets.models.first_token import only_first_token
from lightning_text_buckets.models.metrics import (
    TEXT_METRICS,
    Outcome,
    check_text_metrics,
    perplexity,
    scored_labels,
    token_loss,
)
from lightning_text_buckets.models.search import check_search
from lightning_text_buckets.models.sharding import call_as_forward, is_sharded, on_all_ranks
from lightning_text_buckets.tasks.base import SplitName
from lightning_text_buckets.tokens.encoder import LACKS_LANGUAGES

Classified = ClassificationDataModule | TokenClassificationDataModule
Data = Classified | Seq2SeqDataModule | CausalLMDataModule

_AUTO_CLASSES = dict.fromkeys(["multiclass", "multilabel", "regression"], "AutoModelForSequenceClassification") | {
    "token_classification": "AutoModelForTokenClassification",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "causal_lm": "AutoModelForCausalLM",
}
_BY_TOKEN = ("causal_lm", "token_classification")


class HuggingFaceModel(ReferenceModel):
    """Fine-tunes a classifier, a tagger, an encoder-decoder or a decoder, with the other reference models' metrics.

    Example::

        data = ClassificationDataModule("train.csv", tokenizer="distilbert/distilbert-base-uncased")
        model = HuggingFaceModel.from_data(data, "distilbert/distilbert-base-uncased")

    ``from_data``, and each run of a Trainer that has the DataModule, match the model to the data's tokenizer and
    classes, or refuse them. Before its first step on packed rows, it makes sure that they cannot see each other.

    Args:
        name: A Hub name or a folder.
        num_classes: The width of a new classification head.
        pad_id: The tokenizer's. It follows a generated row, and stands in where the model has none.
        max_new_tokens, num_beams, length_penalty, text_metrics, bleu_tokenizer: As for ``TransformerSeq2Seq``.
        generation: Further options of transformers' ``GenerationConfig``. The model's own are not used.
        lora: True, or options of peft's ``LoraConfig``, to train adapters in place of all weights.
        attn_implementation: As transformers takes it, such as ``"eager"`` or ``"flash_attention_2"``.
        architecture: Filled in for checkpoints, which then load with no download.
    """

    def __init__(
        self,
        name: str,
        *,
        task: ClassTask | Literal["seq2seq", "causal_lm"] = "multiclass",
        num_classes: int = 2,
        pad_id: int | None = None,
        max_new_tokens: int = 200,
        num_beams: int = 1,
        length_penalty: float = 1.0,
        generation: Mapping[str, Any] | None = None,
        text_metrics: Sequence[str] = TEXT_METRICS,
        bleu_tokenizer: str | None = None,
        lora: bool | Mapping[str, Any] | None = None,
        attn_implementation: str | None = None,
        lr: float = 5e-5,
        weight_decay: float = 0.01,
        architecture: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        auto = getattr(transformers, _AUTO_CLASSES[one_of("task", task, _AUTO_CLASSES)])
        check_search(max_new_tokens, num_beams, length_penalty)
        check_text_metrics(text_metrics, bleu_tokenizer)
        generating.check_options(generation)
        lora = True if lora == {} else lora
        self.save_hyperparameters()
        generates, kernels = self.class_task is None, {"attn_implementation": attn_implementation}
        # What the weights were trained on: the name of each output, and the id of each token. None is unknown.
        self._classes: list[str] | None = None
        self._vocabulary: dict[str, int] | None
        self._awaits_classes = architecture is None  # the head is as downloaded, and has met no data
        self._has_new_tokens = bool(architecture and architecture.get("has_new_tokens"))
        self._end_ids: list[int] | None = (architecture or {}).get("end_ids")
        self._encoding: export.Encoding | None = None
        self._packing_guard = PackingGuard()
        if architecture is not None:
            config = transformers.AutoConfig.for_model(**architecture["model"])
            self.net = auto.from_config(config, dtype="float32", **kernels)
            if generates:
                self.net.generation_config = transformers.GenerationConfig.from_dict(architecture["generation"])
            self._classes, self._vocabulary = architecture.get("classes"), architecture.get("vocabulary")
        else:
            names = heads.output_names(transformers.AutoConfig.from_pretrained(name))
            head = {} if generates else {"num_labels": num_classes, "ignore_mismatched_sizes": True}
            self.net, loaded = auto.from_pretrained(name, dtype="float32", output_loading_info=True, **head, **kernels)
            self.net.train()
            if not generates and len(names) == num_classes:
                is_new = f"{heads.output_layer(self.net)[0]}.weight" in loaded["missing_keys"]
                self._classes = None if is_new else names
            self._vocabulary = token_ids.own_vocabulary(name)
        if not positions.has_pad_id(self.net.config):
            self.net.config.pad_token_id = pad_id
        self._positions = positions.positions_by_field(self.net, task == "seq2seq")
        self._add_adapters(self.net)
        self._describe_architecture()

    @classmethod
    def from_data(cls, data: Data, name: str, **options: Any) -> Self:
        """A model for the task of ``data``, whose tokenizer must be the model's own."""
        if not isinstance(data, Data):
            raise ValueError(f"{cls.__name__}.from_data takes one of the text DataModules, got a {type(data).__name__}")
        if not isinstance(data, Classified):
            model = cls(name, task="seq2seq" if isinstance(data, Seq2SeqDataModule) else "causal_lm", **options)
        else:
            width = data.num_classes
            if data.classes and options.get("architecture") is None:
                names = heads.output_names(transformers.AutoConfig.from_pretrained(name))
                if len(heads.outputs_by_name(names, data.classes)) == width:
                    width = len(names)  # the head has these classes, so it is loaded even if it has others too
            task: ClassTask = data.task if isinstance(data, ClassificationDataModule) else "token_classification"
            model = cls(name, task=task, num_classes=width, pad_id=data.pad_id, **options)
            if data.classes:
                model._take_classes(data.classes)
        model._match(data)
        return model

    @property
    def class_task(self) -> ClassTask | None:
        return None if self.hparams.task in ("seq2seq", "causal_lm") else self.hparams.task

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the weights, the class names and the tokenizer, as ``transformers.pipeline`` loads them.

        Adapters are merged into the weights that are written. Under DDP or ``fully_shard``, call it on every rank.
        """
        weights = export.whole_weights(self.net)
        if self.global_rank:
            return
        with torch.random.fork_rng(devices=[]):
            net = type(self.net)(copy.deepcopy(self.net.config))
            self._add_adapters(net)
        net.load_state_dict(weights, assign=not self.hparams.lora)
        net.tie_weights()
        if self.hparams.lora:
            from lightning_text_buckets.models.lora import merge_adapters

            merge_adapters(net)
        search = None if self.class_task else generating.settings(self.net, self.hparams, self._end_ids)
        Path(folder).mkdir(parents=True, exist_ok=True)
        export.save_network(net, Path(folder), self.hparams.task, search)
        export.save_tokenizer(self._encoding, self.hparams.name, Path(folder), self.hparams.task, self._has_new_tokens)

    def check_lengths(self, data: Data, *splits: SplitName) -> None:
        """Refuse a row of these splits that is longer than the model's positions."""
        for split in filter(data.has_split, splits if self._positions else ()):
            for field, (length, locate) in data.longest_rows(split).items():
                if field in self._positions and length > self._positions[field].size:
                    self._positions[field].refuse(field, length, locate())

    def setup(self, stage: str) -> None:
        super().setup(stage)
        # Training needs the final weights for its optimizer. Other runs wait for the checkpoint, which may bring
        # the tokenizer and the classes.
        if stage == "fit":
            splits: list[SplitName] = ["train", "val"] if self.trainer.limit_val_batches else ["train"]
            self._start_run(*splits)
            self._forget_unmatched_classes()

    def on_validation_start(self) -> None:
        if self.trainer.state.fn != "fit":
            self._start_run("val")

    def on_test_start(self) -> None:
        self._start_run("test")

    def on_predict_start(self) -> None:
        self._start_run("predict")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The weights that follow have the checkpoint's classes and tokens, however this model was made."""
        if not (saved := checkpoint.get("hyper_parameters", {}).get("architecture")):
            return
        self._classes, self._vocabulary = saved.get("classes"), saved.get("vocabulary")
        self._awaits_classes, self._has_new_tokens = False, bool(saved.get("has_new_tokens"))
        if self._classes:
            heads.name_outputs(self.net.config, self._classes)
        if (size := saved["model"].get("vocab_size")) != getattr(self.net.config, "vocab_size", size):
            self.net.resize_token_embeddings(size, mean_resizing=False)
        self._describe_architecture()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._forget_unmatched_classes()
        return super().load_state_dict(*args, **kwargs)

    def forward(self, *, at: Tensor | None = None, **inputs: Any) -> Tensor:
        """The logits: of each row for classification, of each label for seq2seq, or else of each token.

        Args:
            at: For a decoder, a mask of the only places to give logits for. For a packed classifier, the place that
                its head reads in each row. ``summed_loss`` and ``logits_for`` pass it.
        """
        if self.hparams.task != "seq2seq" or inputs.get("labels") is None:  # only a decoder's inputs come from them
            inputs.pop("labels", None)
        if self.hparams.task == "causal_lm":
            inputs["use_cache"] = False
        positions.check_batch(inputs, self._positions)
        return self._run_packed(inputs, at) if positions.is_packed(inputs) else self._run_padded(inputs, at)

    def logits_for(self, batch: Batch) -> Tensor:
        self._check(batch)
        return self._logits(batch)

    def summed_loss(self, batch: Batch) -> Tensor:
        if self.class_task is not None:
            return super().summed_loss(batch)
        scored = scored_labels(batch, causal=self.hparams.task == "causal_lm")
        if self.hparams.task == "causal_lm":
            self._check(batch)
            return token_loss(self(**batch, at=scored.roll(-1, 1)), scored, batch)
        logits = self.logits_for(batch)
        return token_loss(logits[scored[:, : logits.shape[1]]], scored, batch)

    def metrics_of(self, outcomes: list[Outcome]) -> dict[str, float]:
        return (perplexity(outcomes) if self.hparams.task == "causal_lm" else {}) | super().metrics_of(outcomes)

    def generate_for(self, batch: Batch) -> Tensor:
        inputs = {key: (batch.prompts or batch)[key] for key in ("input_ids", "attention_mask")}
        positions.check_batch(inputs, self._positions, batch.indices.tolist())
        return call_as_forward(self, "_generate", inputs)  # either this module or the network may be the sharded one

    def _generate(self, inputs: dict[str, Tensor]) -> Tensor:
        config, sharded = generating.settings(self.net, self.hparams, self._end_ids), is_sharded(self)
        limit = self._positions.get("target" if self.hparams.task == "seq2seq" else "text")
        size = limit.size if limit and limit.has_table else None
        if self.hparams.task == "causal_lm":
            return generating.complete(self.net, inputs, config, size, sharded=sharded)
        config.max_new_tokens = min(config.max_new_tokens, size or config.max_new_tokens)
        inputs = positions.as_if_alone(inputs, self.net.config, self._positions)
        return generating.generate(self.net, inputs, config, sharded=sharded)

    def _run_padded(self, inputs: dict[str, Any], at: Tensor | None) -> Tensor:
        mask = inputs.get("attention_mask")
        if (labels := inputs.get("labels")) is not None:
            # Filler borrows the first row's labels, since mBART looks for the last label of every row.
            inputs["labels"] = torch.where((labels == IGNORED_LABEL).all(1, keepdim=True), labels[:1], labels)
        inputs = positions.as_if_alone(inputs if at is None else inputs | {"at": at}, self.net.config, self._positions)
        if at is not None:
            return packed_inputs.logits_at(self.net, inputs, inputs.pop("at"))
        with nullcontext() if is_sharded(self) else only_first_token(self.net):  # FSDP may do checkpointing of its own
            logits = self.net(**inputs).logits
        return positions.in_given_places(logits, mask, self.net.config) if self.hparams.task in _BY_TOKEN else logits

    def _run_packed(self, inputs: dict[str, Any], at: Tensor | None) -> Tensor:
        task = self.hparams.task
        if task == "seq2seq":
            return packed_inputs.translate(self.net, inputs)
        first = self._positions["text"].first if self._positions else 0
        causal = task == "causal_lm" or packed_inputs.is_decoder(self.net)
        inputs = packed_inputs.for_each_token(self.net, inputs, first, causal=causal)
        if task in _BY_TOKEN:
            return self.net(**inputs).logits if at is None else packed_inputs.logits_at(self.net, inputs, at)
        if at is None:
            raise ValueError("A packed batch's inputs do not tell rows from padding, so call model.logits_for(batch)")
        return packed_inputs.classify(self.net, inputs, at)

    def _logits(self, batch: Batch) -> Tensor:
        if batch.packed and self.hparams.task not in ("seq2seq", *_BY_TOKEN):
            return self(**batch, at=packed_inputs.read_places(self.net, batch))
        return self(**batch)

    def _check(self, batch: Batch) -> None:
        """Refuse a row that is too long, and a network that mixes packed rows."""
        positions.check_batch(batch, self._positions, batch.indices.tolist())
        if isinstance(batch, PackedBatch):
            is_known = not self._packing_guard.is_new(batch)
            if not (on_all_ranks(is_known, batch.row_mask.device) if is_sharded(self) else is_known):
                self._packing_guard.check(self, batch, self._logits)

    def _tags(self) -> list[str] | None:
        return self._classes

    def _add_adapters(self, net: Any) -> None:
        if self.hparams.lora:
            from lightning_text_buckets.models.lora import add_adapters  # peft is an extra

            add_adapters(net, self.hparams.lora, classifies=self.class_task is not None)

    def _start_run(self, *splits: SplitName) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, Data):
            return
        with torch.inference_mode(False):  # new weights must stay trainable after a test
            self._match(data)
            if isinstance(data, Classified):
                self._match_classes(data, splits[0])
        if isinstance(data, Seq2SeqDataModule) and "predict" in splits and data.encoder("target").lacks_languages:
            if self.net.generation_config.forced_bos_token_id is None:
                raise ValueError(LACKS_LANGUAGES)
            warnings.warn(LACKS_LANGUAGES, stacklevel=2)
        self.check_lengths(data, *splits)

    def _match(self, data: Data) -> None:
        """Refuse a tokenizer that is not the model's, and take its added tokens, its pad id and its language."""
        tokenizers = {field: data.tokenizers[field] for field in _fields_of(data)}
        if self._vocabulary is not None:
            embeddings = token_ids.count_embeddings(self.net.config)
            found = {
                field: token_ids.difference(each, self._vocabulary, embeddings) for field, each in tokenizers.items()
            }
            wrong = [(field, difference) for field, difference in found.items() if difference]
            # A model that was joined from two has a vocabulary for each side, and comes with one of them.
            if len(wrong) > hasattr(self.net.config, "decoder"):
                remedy = f"tokenizer={self.hparams.name!r}" if self._vocabulary else "the model's own as tokenizer="
                raise ValueError(
                    f"The tokenizer of the {wrong[0][0]} is not that of {self.hparams.name}: {wrong[0][1]}. "
                    f"Give the DataModule {remedy}."
                )
        for tokenizer in () if hasattr(self.net.config, "decoder") else tokenizers.values():
            self._has_new_tokens |= token_ids.add_embeddings(self.net, tokenizer, is_own=bool(self._vocabulary))
        if self._has_new_tokens and self.hparams.lora:  # their vectors are random, and must be learned
            for layer in filter(None, (self.net.get_input_embeddings(), self.net.get_output_embeddings())):
                layer.requires_grad_(True)
        field, template = _fields_of(data)[0], getattr(data, "chat_template", None)
        self._encoding = export.Encoding(data.given_tokenizer(field), data.encoder(field), template)
        self._end_ids = data.end_ids if isinstance(data, CausalLMDataModule) else None
        self.hparams.pad_id = data.pad_id
        if not positions.has_pad_id(self.net.config):
            self.net.config.pad_token_id = data.pad_id
        if isinstance(data, Seq2SeqDataModule) and not (target := data.encoder("target")).lacks_languages:
            token_ids.start_in_language(self.net, target, data.decoder_start_id)
        self._describe_architecture()

    def _match_classes(self, data: Classified, split: SplitName) -> None:
        if split == "predict" and not data.can_know_classes():
            return  # predictions are then the model's own numbers
        if not (classes := data.classes):
            return
        if len(classes) == self.net.config.num_labels:
            self._take_classes(classes)
        elif any(classes.index(name) != at for name, at in heads.outputs_by_name(self._classes or [], classes).items()):
            raise ValueError(
                f"The model's classes are {self._classes!s:.300}, but the data numbers {classes!s:.300}. "
                "Give the DataModule the model's as classes=, or make the model with from_data."
            )

    def _take_classes(self, classes: list[str]) -> None:
        if self._classes is not None:
            heads.match_head(self.net, self._classes, classes)
        heads.name_outputs(self.net.config, classes)
        self._classes, self.hparams.num_classes = list(classes), len(classes)
        self._awaits_classes = False
        self._describe_architecture()

    def _forget_unmatched_classes(self) -> None:
        """The head is about to change, by bare loaders or bare weights, and its names may no longer hold."""
        if self._awaits_classes:
            self._classes = None
            self._describe_architecture()

    def _describe_architecture(self) -> None:
        configs = {"model": self.net.config}
        if self.class_task is None:
            configs["generation"] = self.net.generation_config
        self.hparams.architecture = {key: json.loads(config.to_json_string(False)) for key, config in configs.items()}
        vocabulary = self._vocabulary and token_ids.sample(self._vocabulary)
        self.hparams.architecture |= {"classes": self._classes, "vocabulary": vocabulary}
        self.hparams.architecture |= {"has_new_tokens": self._has_new_tokens, "end_ids": self._end_ids}


def _fields_of(data: Data) -> tuple[str, ...]:
    return ("source", "target") if isinstance(data, Seq2SeqDataModule) else ("text",)
