"""A pretrained Hugging Face model, for either DataModule. Needs the ``hf`` extra."""

import json
from typing import Any, Literal

from torch import Tensor
from torch.nn import functional as F
from typing_extensions import Self

from lightning_text_buckets.datamodules.classification import ClassificationDataModule
from lightning_text_buckets.datamodules.seq2seq import Seq2SeqDataModule
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch
from lightning_text_buckets.models.base import ReferenceModel
from lightning_text_buckets.models.metrics import Outcome, class_loss, class_outcome, class_predictions
from lightning_text_buckets.tasks.labels import LabelKind

try:
    import transformers
except ImportError as error:
    raise ImportError("HuggingFaceModel needs transformers: pip install 'lightning-text-buckets[hf]'") from error


class HuggingFaceModel(ReferenceModel):
    """Fine-tunes a sequence classifier or an encoder-decoder, with the metrics of the other reference models.

    Args:
        name: A Hub name or a folder.
        num_classes: The width of a new classification head.
        pad_id: The tokenizer's, by which a decoder-only classifier finds the end of a row.
        max_new_tokens: The most tokens to generate for a row. Decoding is greedy.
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
        lr: float = 5e-5,
        weight_decay: float = 0.01,
        architecture: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        generates = task == "seq2seq"
        auto: Any = transformers.AutoModelForSeq2SeqLM if generates else transformers.AutoModelForSequenceClassification
        if architecture is not None:
            self.net = auto.from_config(transformers.AutoConfig.for_model(**architecture["model"]))
            if generates:
                self.net.generation_config = transformers.GenerationConfig.from_dict(architecture["generation"])
            return
        head = {} if generates else {"num_labels": num_classes, "ignore_mismatched_sizes": True}
        self.net = auto.from_pretrained(name, dtype="float32", **head).train()
        if self.net.config.pad_token_id is None:
            self.net.config.pad_token_id = pad_id
        configs = {"model": self.net.config} | ({"generation": self.net.generation_config} if generates else {})
        self.hparams.architecture = {key: json.loads(config.to_json_string(False)) for key, config in configs.items()}

    @classmethod
    def from_data(cls, data: ClassificationDataModule | Seq2SeqDataModule, name: str, **options: Any) -> Self:
        """A model for the task of ``data``, whose tokenizer must be the model's own."""
        if isinstance(data, Seq2SeqDataModule):
            return cls(name, task="seq2seq", **options)
        return cls(name, task=data.task, num_classes=data.num_classes, pad_id=data.pad_id, **options)

    def forward(self, **inputs: Tensor) -> Tensor:
        """The logits: of each label token for seq2seq, or else of each row."""
        if self.hparams.task != "seq2seq":
            inputs.pop("labels", None)
        return self.net(**inputs).logits

    def summed_loss(self, batch: Batch) -> Tensor:
        if self.hparams.task != "seq2seq":
            return class_loss(self.hparams.task, self(**batch), batch)
        labels = batch["labels"].masked_fill(~batch.row_mask[:, None], IGNORED_LABEL)
        return F.cross_entropy(self(**batch).flatten(0, 1), labels.flatten(), reduction="sum")

    def outcome(self, batch: Batch) -> Outcome:
        if self.hparams.task != "seq2seq":
            return class_outcome(self.hparams.task, self(**batch), batch)
        return super().outcome(batch)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        if self.hparams.task != "seq2seq":
            return class_predictions(self.hparams.task, self(**batch))[: batch.num_rows]
        greedy = transformers.GenerationConfig(max_new_tokens=self.hparams.max_new_tokens, num_beams=1, do_sample=False)
        source = {key: batch[key] for key in ("input_ids", "attention_mask")}
        return self.net.generate(**source, generation_config=greedy)[: batch.num_rows]
