"""A dataset and a module of your own: clips of `[frames, 80]` features, with fresh noise in every epoch."""

import pytorch_lightning as pl
import torch

from lightning_text_buckets import DatasetDataModule, MaxTokens, OrderedPredictions, PadCollate

PITCHES = 4


class Clips(torch.utils.data.Dataset):
    """Each clip is loud in one band, which is its label."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        frames = torch.randn(20 + index * 37 % 180, 80)  # the DataModule seeds this by the epoch and the index
        frames[:, index % PITCHES * 20] += 2
        return {"frames": frames, "labels": index % PITCHES}


def count_frames(clip):
    return len(clip["frames"])


class PitchClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(80, PITCHES)

    def forward(self, batch):
        lengths = batch.lengths[0].to(self.device)
        return self.head(batch["frames"].sum(1) / lengths[:, None])

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self(batch), batch["labels"])

    def predict_step(self, batch, batch_idx):
        return self(batch).argmax(1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


if __name__ == "__main__":
    data = DatasetDataModule(
        Clips(400), predict=Clips(100), lengths=count_frames, collate=PadCollate(), batching=MaxTokens(2000)
    )
    model, ordered = PitchClassifier(), OrderedPredictions()
    trainer = pl.Trainer(max_epochs=2, callbacks=[ordered], logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    trainer.predict(model, data)
    right = sum(pitch == index % PITCHES for index, pitch in enumerate(ordered.predictions))
    print(f"{right} of 100 clips have the right pitch")
