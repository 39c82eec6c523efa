"""A pretrained Hugging Face model, for any of the text DataModules. Needs the ``hf`` extra."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import Self

try:
    import transformers
except ImportError as error:
    raise ImportError("HuggingFaceModel needs transformers: pip install 'lightning-text-buckets[hf]'") from error

from lightning_text_buckets.common.arguments import one_of
from lightning_text_buckets.core.labels.classes import declared_classes
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch
from lightning_text_buckets.loading.leaks import PackingGuard
from lightning_text_buckets.loading.packing import PackedBatch
from lightning_text_buckets.models import export, generation as generating, heads, packed_inputs, positions, token_ids
from lightning_text_buckets.models.base import ReferenceModel
from lightning_text_buckets.models.classifying import ClassTask
from lightning_text_buckets.models.first_token import only_first_token
from lightning_text_buckets.models.metrics import Outcome, perplexity, scored_labels, token_loss
from lightning_text_buckets.models.search import check_search, count_unended
from lightning_text_buckets.models.sharding import call_as_forward, is_sharded, on_all_ranks
from lightning_text_buckets.models.text_metrics import TEXT_METRICS, check_text_metrics
from lightning_text_buckets.tasks.causal_lm.datamodule import CausalLMDataModule
from lightning_text_buckets.tasks.classification.datamodule import ClassificationDataModule
from lightning_text_buckets.tasks.seq2seq.datamodule import Seq2SeqDataModule
from lightning_text_buckets.tasks.token_classification.datamodule import TokenClassificationDataModule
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
        num_classes: The width of the classification head, which is new unless it has that width. By default, its own.
        head_classes: The data's name for each class of the pretrained head, in the order of the head.
        new_head: Whether to train a new output layer, in place of one that the model has.
        pad_id: The tokenizer's. It follows a generated row, and stands in where the model has none.
        max_new_tokens, num_beams, length_penalty, text_metrics, bleu_tokenizer: As for ``TransformerSeq2Seq``.
        generation: Further options of transformers' ``GenerationConfig``. The model's own are not used.
        lora: True, or options of peft's ``LoraConfig``, to train adapters in place of all weights.
        attn_implementation: As transformers takes it, such as ``"eager"`` or ``"flash_attention_2"``.
        architecture: Filled in for checkpoints, which then load with no download.
    """

    is_pretrained = True  # tells LRFinder so, also where a checkpoint brings the weights

    def __init__(
        self,
        name: str,
        *,
        task: ClassTask | Literal["seq2seq", "causal_lm"] = "multiclass",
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
        self.save_hyperparameters(ignore=["head_classes", "new_head"])  # the architecture has what came of them
        generates = self.class_task is None
        loading = {"dtype": "float32", "attn_implementation": attn_implementation, "trust_remote_code": False}
        self._vocabulary: dict[str, int] | None  # the id of each token that the weights know; None is unknown
        self._positive_class: int | None = (architecture or {}).get("positive_class")  # for a head of one logit
        self._tokenizer_options: dict[str, Any] | None = (architecture or {}).get("tokenizer_options")
        self._awaits_classes = architecture is None  # the head is as downloaded, and has met no data
        self._has_new_tokens = bool(architecture and architecture.get("has_new_tokens"))
        self._end_ids: list[int] | None = (architecture or {}).get("end_ids")
        self._encoding: export.Encoding | None = None
        self._packing_guard = PackingGuard()
        if architecture is not None:
            config = transformers.AutoConfig.for_model(**architecture["model"])
            self.net = auto.from_config(config, **loading)
            if generates:
                self.net.generation_config = transformers.GenerationConfig.from_dict(architecture["generation"])
            self._classes, self._vocabulary = architecture.get("classes"), architecture.get("vocabulary")
        else:
            self.net, loaded = auto.from_pretrained(name, output_loading_info=True, **loading)
            self.net.train()
            if not generates:
                is_trained = f"{heads.output_layer(self.net)[0]}.weight" not in loaded["missing_keys"]
                self._set_up_head(is_trained and not new_head, head_classes)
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
            model._follow_targets(data)
        else:
            task: ClassTask = data.task if isinstance(data, ClassificationDataModule) else "token_classification"
            model = cls(name, task=task, pad_id=data.pad_id, **options)
            if task != "regression" and options.get("architecture") is None:
                model._fit_head(data)
        model._match(data)
        return model

    @property
    def class_task(self) -> ClassTask | None:
        return None if self.hparams.task in ("seq2seq", "causal_lm") else self.hparams.task

    def save_pretrained(self, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
        """Write the weights, the class names and the tokenizer, as ``transformers.pipeline`` loads them.

        The export is whole or absent. Adapters are merged into its weights. Under DDP or ``fully_shard``, call this on
        every rank.

        Args:
            tokenizer: One of transformers, in place of the data's. With False, the export has none.
        """
        tokenizer = self.export_tokenizer() if tokenizer is None else copy.deepcopy(tokenizer)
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
        with export.replacing(Path(folder)) as new:
            export.save_network(net, new, self.hparams.task, None if self.class_task else self._generation_config())
            if tokenizer is not False:
                export.save_tokenizer(tokenizer, self._tokenizer_options, new, self.hparams.task)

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
            if self._awaits_classes and (data := self._data()):
                self.match_classes(data, "train")
            self._forget_unmatched_classes()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if saved := checkpoint.get("hyper_parameters", {}).get("architecture"):
            self._classes, self._vocabulary = saved.get("classes"), saved.get("vocabulary")
            self._awaits_classes, self._has_new_tokens = False, bool(saved.get("has_new_tokens"))
            self._positive_class = saved.get("positive_class")
            if self.class_task is not None:
                if (width := len(saved["model"]["id2label"])) != self.net.config.num_labels:
                    self._renew_outputs(width)
                if self._classes:
                    self._name_outputs(self._classes)
            if (size := saved["model"].get("vocab_size")) != getattr(self.net.config, "vocab_size", size):
                self.net.resize_token_embeddings(size, mean_resizing=False)
            self._describe_architecture()
        super().on_load_checkpoint(checkpoint)

    def reset_head(self, classes: Sequence[Any]) -> None:
        self._positive_class = None
        super().reset_head(classes)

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
        logits = self._logits(batch)
        if self._positive_class is None:
            return logits
        # Beside a logit of 0, a softmax is the sigmoid, and cross-entropy is binary cross-entropy.
        return F.pad(logits, (self._positive_class, 1 - self._positive_class))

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

    def count_at_limit(self, batch: Batch, ids: Tensor) -> int:
        config = self._generation_config()
        limits, ends = config.max_new_tokens, config.eos_token_id
        if self.hparams.task == "causal_lm":
            lengths = (batch.prompts or batch)["attention_mask"].sum(1)[: len(ids)]
            limits = generating.room_after(lengths, limits, self._written_positions())
        else:
            ids = ids[:, 1:]  # the decoder's first input, which may be the end token
        is_forced = config.forced_eos_token_id is not None  # the last place then has an end token in any case
        return count_unended(ids, [ends] if isinstance(ends, int) else ends or [], limits - int(is_forced))

    def _written_positions(self) -> int | None:
        limit = self._positions.get("target" if self.hparams.task == "seq2seq" else "text")
        return limit.size if limit and limit.has_table else None

    def _generation_config(self) -> Any:
        config = generating.settings(self.net, self.hparams, self.generation_limit, self._end_ids)
        config.max_new_tokens = min(config.max_new_tokens, self._written_positions() or config.max_new_tokens)
        return config

    def _generate(self, inputs: dict[str, Tensor]) -> Tensor:
        config, sharded = self._generation_config(), is_sharded(self)
        if self.hparams.task == "causal_lm":
            return generating.complete(self.net, inputs, config, self._written_positions(), sharded=sharded)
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

    def _add_adapters(self, net: Any) -> None:
        if self.hparams.lora:
            from lightning_text_buckets.models.lora import add_adapters  # peft is an extra

            add_adapters(net, self.hparams.lora, classifies=self.class_task is not None)

    def _start_evaluation(self, split: SplitName) -> None:
        self._start_run(split)
        super()._start_evaluation(split)

    def _check_vocabularies(self, data: TextDataModule) -> None:
        """``_match`` compares the tokens themselves."""

    def _start_run(self, *splits: SplitName) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, Data):
            return
        with torch.inference_mode(False):  # new weights must stay trainable after a test
            self._match(data)
        if isinstance(data, Seq2SeqDataModule) and "predict" in splits and data.encoder("target").lacks_languages:
            raise ValueError(LACKS_LANGUAGES)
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
        self._encoding = export.Encoding(data.given_tokenizer(field), data.encoder(field))
        self._tokenizer_options = export.tokenizer_options(data.encoder(field), template)
        self._end_ids = data.end_ids if isinstance(data, CausalLMDataModule) else None
        self.hparams.pad_id = data.pad_id
        if not positions.has_pad_id(self.net.config):
            self.net.config.pad_token_id = data.pad_id
        if isinstance(data, Seq2SeqDataModule) and not (target := data.encoder("target")).lacks_languages:
            token_ids.start_in_language(self.net, target, data.decoder_start_id)
        self._describe_architecture()

    def _set_up_head(self, is_trained: bool, head_classes: Sequence[Any] | None) -> None:
        """Read the classes of the head that was loaded, or make a new one where it has none or another width."""
        config, task, width = self.net.config, self.class_task, self.hparams.num_classes
        names = heads.output_names(config)
        if is_trained and task == "multiclass" and len(names) == 1 and width in (None, 2):
            negative, positive = heads.UNNAMED_BINARY
            names = [getattr(config, "negative_label", negative), positive if names == [negative] else names[0]]
            self._positive_class = 1
        if head_classes is not None:
            if not is_trained or len(given := declared_classes(head_classes)) != len(names):
                found = f"{names!s:.300}" if is_trained else "none"
                raise ValueError(f"head_classes must name each class of the trained head, which has {found}")
            names = given
        width = width or (1 if task == "regression" else len(names))
        if not is_trained or width != len(names):
            self._renew_outputs(width)
            self._former_classes = names if is_trained else None
        elif task != "regression":
            self._classes = names

    def _fit_head(self, data: Classified) -> None:
        """Keep the outputs of a trained head for the classes that are to be learned, or else make a new head."""
        if (names := self._classes) is None:
            self.reset_head(data.classes or [])
            return
        if not (data.fixed_classes or data.has_split("train")):
            scored: tuple[SplitName, ...] = ("test", "val")
            self.match_classes(data, next(filter(data.has_split, scored), "predict"))
            return
        classes = data.classes or []
        outputs = self._outputs_of(classes, in_order=bool(data.fixed_classes))
        if len(outputs) == len(classes) and (self._positive_class is None or len(classes) == 2):
            self._former_classes = names if len(classes) < len(names) else None
            self._keep_classes({name: outputs[name] for name in classes})
        elif len(classes) != len(names) and data.has_split("train"):
            self.reset_head(classes)
        else:
            raise self._other_classes(classes)

    def _output_layer(self) -> nn.Linear:
        return heads.output_layer(self.net)[1]

    def _renew_outputs(self, width: int) -> None:
        heads.renew_outputs(self._output_layer(), width)
        heads.name_outputs(self.net, [f"LABEL_{number}" for number in range(width)])

    def _fits(self, classes: Sequence[str]) -> bool:
        return len(classes) == (self.net.config.num_labels if self._positive_class is None else 2)

    def _name_outputs(self, classes: Sequence[str]) -> None:
        super()._name_outputs(classes)
        if (positive := self._positive_class) is None:
            heads.name_outputs(self.net, classes)
        else:
            heads.name_outputs(self.net, [classes[positive]])
            self.net.config.negative_label = classes[1 - positive]
        self.hparams.num_classes, self._awaits_classes = len(classes), False
        self._describe_architecture()

    def _outputs_of(self, classes: Sequence[str], *, in_order: bool) -> dict[str, int]:
        found = super()._outputs_of(classes, in_order=in_order)
        negative, positive = self._classes if self._classes and self._positive_class == 1 else (None, "")
        if len(found) < len(classes) and negative == heads.UNNAMED_BINARY[0]:
            return heads.binary_outputs(positive, classes, in_order=in_order)
        return found

    def _keep_classes(self, outputs: Mapping[str, int]) -> None:
        if self._positive_class is None:
            super()._keep_classes(outputs)
        else:
            self._positive_class = list(outputs.values()).index(self._positive_class)
            self._name_outputs(list(outputs))

    def _other_classes(self, classes: Sequence[str], remedy: str | None = None) -> ValueError:
        if self._awaits_classes:
            order = "the head's order" if self._positive_class is None else "the order [negative, positive]"
            remedy = (
                f"If they are the same classes, give the model head_classes=, with the data's names in {order}. To "
                "fine-tune on other classes, give it new_head=True. With Hydra, these are options of model."
            )
        return super()._other_classes(classes, remedy)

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
        self.hparams.architecture |= {
            "positive_class": self._positive_class,
            "tokenizer_options": self._tokenizer_options,
        }


def _fields_of(data: Data) -> tuple[str, ...]:
    return ("source", "target") if isinstance(data, Seq2SeqDataModule) else ("text",)
