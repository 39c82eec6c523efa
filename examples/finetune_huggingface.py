"""Fine-tune a Hugging Face model on pairs of sentences. Needs the `hf` extra, and downloads 90 MB."""

import pytorch_lightning as pl
import torch
from transformers import AutoModelForSequenceClassification

from lightning_text_buckets import ClassificationDataModule, MaxTokens

NAME = "sentence-transformers/all-MiniLM-L6-v2"
ANIMALS = ["cat", "dog", "horse", "bird", "goat", "fox"]
ROWS = [
    {"premise": f"A {seen} sleeps in the garden.", "claim": f"There is a {named}.", "label": seen == named}
    for seen in ANIMALS
    for named in ANIMALS
]


class FineTuner(pl.LightningModule):
    def __init__(self, classes):
        super().__init__()
        names = {"id2label": dict(enumerate(classes)), "label2id": {name: at for at, name in enumerate(classes)}}
        self.net = AutoModelForSequenceClassification.from_pretrained(NAME, **names).train()

    def training_step(self, batch, batch_idx):
        loss = self.net(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


if __name__ == "__main__":
    data = ClassificationDataModule(ROWS, text=["premise", "claim"], tokenizer=NAME, batching=MaxTokens(256))
    trainer = pl.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(FineTuner(data.classes), data)
    print(f"loss {trainer.callback_metrics['loss']:.3f} after {trainer.global_step} steps")
