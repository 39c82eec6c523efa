"""A pretrained Hugging Face model, for either DataModule. Needs the ``hf`` extra."""

import json
import warnings
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Self

try:
    import transformers
except ImportError as error:
    raise ImportError("HuggingFaceModel needs transformers: pip install 'lightning-text-buckets[hf]'") from error

from lightning_text_buckets.datamodules.classification import ClassificationDataModule
from lightning_text_buckets.datamodules.seq2seq import Seq2SeqDataModule
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch
from lightning_text_buckets.models import heads, positions, token_ids
from lightning_text_buckets.models.base import ReferenceModel
from lightning_text_buckets.models.metrics import (
    Outcome,
    check_bleu_tokenizer,
    class_loss,
    class_metrics,
    class_outcome,
    class_predictions,
    token_loss,
)
from lightning_text_buckets.models.sharding import call_as_forward, is_sharded
from lightning_text_buckets.tasks.base import SplitName
from lightning_text_buckets.tasks.labels import LabelKind
from lightning_text_buckets.tokens.encoder import LACKS_LANGUAGES

Data = ClassificationDataModule | Seq2SeqDataModule


class HuggingFaceModel(ReferenceModel):
    """Fine-tunes a sequence classifier or an encoder-decoder, with the metrics of the other reference models.

    ``from_data``, and each run of a Trainer that has the DataModule, match the model to the data's tokenizer and
    classes, or refuse them.

    Args:
        name: A Hub name or a folder.
        num_classes: The width of a new classification head.
        pad_id: The tokenizer's. It follows a generated row, and stands in where the model has none.
        max_new_tokens: The most tokens to generate for a row. Decoding is greedy.
        bleu_tokenizer: How sacreBLEU finds words, such as ``"zh"`` or ``"char"``. By default, as ``"13a"`` does.
        architecture: Filled in for checkpoints, which then load with no download.
    """

    def __init__(
        self,
        name: str,
        *,
        task: LabelKind | Literal["seq2seq"] = "multiclass",
        num_classes: int = 2,
        pad_id: int | None = None,
        max_new_tokens: int = 200,
        bleu_tokenizer: str | None = None,
        lr: float = 5e-5,
        weight_decay: float = 0.01,
        architecture: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_bleu_tokenizer(bleu_tokenizer)
        self.save_hyperparameters()
        generates = task == "seq2seq"
        auto: Any = transformers.AutoModelForSeq2SeqLM if generates else transformers.AutoModelForSequenceClassification
        # What the weights were trained on: the name of each output, and the id of each token. None is unknown.
        self._classes: list[str] | None = None
        self._vocabulary: dict[str, int] | None
        self._awaits_classes = architecture is None  # the head is as downloaded, and has met no data
        if architecture is not None:
            self.net = auto.from_config(transformers.AutoConfig.for_model(**architecture["model"]))
            if generates:
                self.net.generation_config = transformers.GenerationConfig.from_dict(architecture["generation"])
            self._classes, self._vocabulary = architecture.get("classes"), architecture.get("vocabulary")
        else:
            names = heads.output_names(transformers.AutoConfig.from_pretrained(name))
            head = {} if generates else {"num_labels": num_classes, "ignore_mismatched_sizes": True}
            self.net, loaded = auto.from_pretrained(name, dtype="float32", output_loading_info=True, **head)
            self.net.train()
            if not generates and len(names) == num_classes:
                is_new = f"{heads.output_layer(self.net)[0]}.weight" in loaded["missing_keys"]
                self._classes = None if is_new else names
            self._vocabulary = token_ids.own_vocabulary(name)
        if not positions.has_pad_id(self.net.config):
            self.net.config.pad_token_id = pad_id
        self._positions = positions.positions_by_field(self.net, generates)
        self._describe_architecture()

    @classmethod
    def from_data(cls, data: Data, name: str, **options: Any) -> Self:
        """A model for the task of ``data``, whose tokenizer must be the model's own."""
        if isinstance(data, Seq2SeqDataModule):
            model = cls(name, task="seq2seq", **options)
        else:
            width = data.num_classes
            if data.classes and options.get("architecture") is None:
                names = heads.output_names(transformers.AutoConfig.from_pretrained(name))
                if len(heads.outputs_by_name(names, data.classes)) == width:
                    width = len(names)  # the head has these classes, so it is loaded even if it has others too
            model = cls(name, task=data.task, num_classes=width, pad_id=data.pad_id, **options)
            if data.classes:
                model._take_classes(data.classes)
        model._match(data)
        return model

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
        self._awaits_classes = False
        if self._classes:
            heads.name_outputs(self.net.config, self._classes)
        if (size := saved["model"].get("vocab_size")) != getattr(self.net.config, "vocab_size", size):
            self.net.resize_token_embeddings(size, mean_resizing=False)
        self._describe_architecture()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._forget_unmatched_classes()
        return super().load_state_dict(*args, **kwargs)

    def forward(self, **inputs: Tensor) -> Tensor:
        """The logits: of each label token for seq2seq, or else of each row."""
        labels = inputs.pop("labels", None)
        if self.hparams.task == "seq2seq" and labels is not None:
            # Filler borrows the first row's labels, since mBART looks for the last label of every row.
            inputs["labels"] = torch.where((labels == IGNORED_LABEL).all(1, keepdim=True), labels[:1], labels)
        positions.check_batch(inputs, self._positions)
        return self.net(**positions.as_if_alone(inputs, self.net.config, self._positions)).logits

    def summed_loss(self, batch: Batch) -> Tensor:
        logits = self._logits(batch)
        if self.hparams.task != "seq2seq":
            return class_loss(self.hparams.task, logits, batch)
        labels = batch["labels"][:, : logits.shape[1]].masked_fill(~batch.row_mask[:, None], IGNORED_LABEL)
        return token_loss(logits.flatten(0, 1), labels.flatten())

    def outcome(self, batch: Batch) -> Outcome:
        if self.hparams.task != "seq2seq":
            return class_outcome(self.hparams.task, self._logits(batch), batch)
        return super().outcome(batch)

    def metrics(self, outcomes: list[Outcome]) -> dict[str, float]:
        generates = self.hparams.task == "seq2seq"
        return super().metrics(outcomes) if generates else class_metrics(self.hparams.task, outcomes)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        if self.hparams.task != "seq2seq":
            return class_predictions(self.hparams.task, self._logits(batch))[: batch.num_rows]
        most, target = self.hparams.max_new_tokens, self._positions.get("target")
        greedy = transformers.GenerationConfig(
            max_new_tokens=min(most, target.size) if target and target.has_table else most,
            num_beams=1,
            do_sample=False,
            pad_token_id=self.hparams.pad_id,
        )
        source = {key: batch[key] for key in ("input_ids", "attention_mask")}
        positions.check_batch(source, self._positions, batch.indices.tolist())
        source = positions.as_if_alone(source, self.net.config, self._positions)
        return call_as_forward(self, "_generate", **source, generation_config=greedy)[: batch.num_rows]

    def _generate(self, **arguments: Any) -> Tensor:
        # Either this module or the network may be the one that is sharded.
        return call_as_forward(self.net, "generate", **arguments, synced_gpus=is_sharded(self))

    def _logits(self, batch: Batch) -> Tensor:
        positions.check_batch(batch, self._positions, batch.indices.tolist())
        return self(**batch)

    def _start_run(self, *splits: SplitName) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, Data):
            return
        with torch.inference_mode(False):  # new weights must stay trainable after a test
            self._match(data)
            if isinstance(data, ClassificationDataModule):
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
            token_ids.add_embeddings(self.net, tokenizer, is_own=bool(self._vocabulary))
        self.hparams.pad_id = data.pad_id
        if not positions.has_pad_id(self.net.config):
            self.net.config.pad_token_id = data.pad_id
        if isinstance(data, Seq2SeqDataModule) and not (target := data.encoder("target")).lacks_languages:
            token_ids.start_in_language(self.net, target, data.decoder_start_id)
        self._describe_architecture()

    def _match_classes(self, data: ClassificationDataModule, split: SplitName) -> None:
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
        if self.hparams.task == "seq2seq":
            configs["generation"] = self.net.generation_config
        self.hparams.architecture = {key: json.loads(config.to_json_string(False)) for key, config in configs.items()}
        vocabulary = self._vocabulary and token_ids.sample(self._vocabulary)
        self.hparams.architecture |= {"classes": self._classes, "vocabulary": vocabulary}


def _fields_of(data: Data) -> tuple[str, ...]:
    return ("source", "target") if isinstance(data, Seq2SeqDataModule) else ("text",)
