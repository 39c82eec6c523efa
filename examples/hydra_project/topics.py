"""A module in the style of lightning-hydra-template. It imports nothing from lightning-text-buckets."""

import lightning as L
import torch
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy


class MeanOfWords(torch.nn.Module):
    def __init__(self, vocab_size, num_classes, pad_id, width):
        super().__init__()
        self.words = torch.nn.EmbeddingBag(vocab_size, width, padding_idx=pad_id)
        self.head = torch.nn.Linear(width, num_classes)

    def forward(self, input_ids):
        return self.head(self.words(input_ids))


class TopicModule(L.LightningModule):
    def __init__(self, net, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net
        self.val_acc = MulticlassAccuracy(net.head.out_features, average="micro")
        self.test_acc = self.val_acc.clone()

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch["input_ids"]), batch["labels"])
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.score(batch, "val", self.val_acc)

    def test_step(self, batch, batch_idx):
        self.score(batch, "test", self.test_acc)

    def predict_step(self, batch, batch_idx):
        return self.net(batch["input_ids"]).argmax(1)

    def score(self, batch, split, accuracy):
        logits = self.net(batch["input_ids"])
        accuracy(logits, batch["labels"])
        self.log(f"{split}/loss", F.cross_entropy(logits, batch["labels"]))
        self.log(f"{split}/acc", accuracy, prog_bar=True)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.parameters())
        scheduler = self.hparams.scheduler(optimizer=optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss"}}
