"""An LSTM over packed sequences: rows come sorted by length, and their lengths stay on the CPU."""

import random

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from lightning_text_buckets import CharVocab, ClassificationDataModule, SortedPool


class LSTMClassifier(pl.LightningModule):
    def __init__(self, vocab_size, num_classes):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, 16)
        self.lstm = nn.LSTM(16, 32)
        self.head = nn.Linear(32, num_classes)

    def training_step(self, batch, batch_idx):
        packed = pack_padded_sequence(self.embedding(batch["input_ids"]), batch.lengths["text"], batch_first=True)
        _, (hidden, _) = self.lstm(packed)
        loss = nn.functional.cross_entropy(self.head(hidden[-1]), batch["labels"])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


if __name__ == "__main__":
    rng = random.Random(0)
    numbers = [rng.randrange(10 ** rng.randint(1, 12)) for _ in range(1000)]
    rows = [{"text": str(number), "label": "odd" if number % 2 else "even"} for number in numbers]

    data = ClassificationDataModule(rows, tokenizer=CharVocab(), batching=SortedPool(batch_size=32, sort_by="text"))
    trainer = pl.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(LSTMClassifier(data.vocab_size, data.num_classes), data)
    print(f"loss {trainer.callback_metrics['loss']:.2f}")
