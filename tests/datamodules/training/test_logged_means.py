"""A plain `self.log` of a mean gives the mean of the split."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch.nn import functional as F

from lightning_text_buckets import Buckets, CausalLMDataModule, ClassificationDataModule, MaxTokens, NamedSets, Packed
from tests.ranks import make_trainer, on_ranks
from tests.toys import labelled, sentences

ROWS = labelled(11)
LOGITS = torch.tensor([0.3, 1.1, -0.7])


class Logging(pl.LightningModule):
    def __init__(self, log):
        super().__init__()
        self.weight, self.log_batch = torch.nn.Parameter(torch.ones(1)), log

    def training_step(self, batch, batch_idx):
        self.log_batch(self, batch)
        return self.weight.sum() * batch.loss_scale

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log_batch(self, batch)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def losses(batch, **options):
    return F.cross_entropy(LOGITS.expand(len(batch["labels"]), 3), batch["labels"], **options)


def true_loss(rows):
    return np.mean([-LOGITS.log_softmax(0)["abc".index(row["label"])] for row in rows])


def log_losses(model, batch):
    name, loss = batch.split, losses(batch)
    model.log(f"{name}/plain", loss, on_epoch=True)
    model.log(f"{name}/synced", loss, on_epoch=True, sync_dist=True)
    model.log(f"{name}/sized", loss, on_epoch=True, sync_dist=True, batch_size=len(batch["input_ids"]))
    model.log(f"{name}/reduced", batch.reduce(losses(batch, reduction="none")), on_epoch=True)
    model.log(f"{name}/constant", loss, on_epoch=True, batch_size=4)
    if batch.num_rows:
        model.log(f"{name}/if_real", loss.item(), on_epoch=True, batch_size=batch.num_rows)


def check_means():
    static = Buckets(2, batch_size=4, static_shapes=True)
    for policy in MaxTokens(40), static, Packed(64, width=32):
        sets = NamedSets({"all": ROWS, "one": ROWS[:1]})
        data = ClassificationDataModule(ROWS, sets, ROWS[:7], batching=policy, eval_batching=policy)
        model, trainer = Logging(log_losses), make_trainer(max_epochs=2, max_steps=-1)
        trainer.fit(model, data)
        found = dict(trainer.callback_metrics) | trainer.test(model, data, verbose=False)[0]
        for kind in "plain", "synced", "sized", "reduced", "constant", "if_real":
            names = (
                f"train/{kind}_epoch",
                f"val/{kind}/dataloader_idx_0",
                f"val/{kind}/dataloader_idx_1",
                f"test/{kind}",
            )
            for name, rows in zip(names, (ROWS, ROWS, ROWS[:1], ROWS[:7]), strict=True):
                assert float(found[name]) == pytest.approx(true_loss(rows), rel=1e-5), (name, policy)
    check_filler_is_not_counted()
    check_mean_metrics()


def check_mean_metrics():
    """lightning-hydra-template keeps its losses in these."""

    def log(model, batch):
        loss = losses(batch)
        model.means["called"](loss)
        model.means["updated"].update(loss.item())
        model.means["weighed"].update(loss, weight=batch.num_rows)
        model.means["by_row"].update(losses(batch, reduction="none"))
        model.log_dict(dict(model.means))

    model = Logging(log)
    model.means = torch.nn.ModuleDict(
        {key: torchmetrics.MeanMetric() for key in ("called", "updated", "weighed", "by_row")}
    )
    (found,) = make_trainer().validate(
        model, ClassificationDataModule(ROWS, ROWS, batching=MaxTokens(40)), verbose=False
    )
    assert found == pytest.approx(dict.fromkeys(model.means, true_loss(ROWS)))
    with torch.inference_mode():
        model.means["called"].update(1.0)
    assert model.means["called"].weight == 1


def check_filler_is_not_counted():
    def log(model, batch):
        model.log("rows", float(len(batch["labels"])), reduce_fx="sum", sync_dist=True)
        model.metrics.update(LOGITS.expand(len(batch["labels"]), 3), batch["labels"])
        model.log_dict(model.metrics)

    rows, model = [{"text": "w1 " * size, "label": label} for size, label in ((1, "a"), (2, "b"))], Logging(log)
    kinds = {"accuracy": torchmetrics.Accuracy, "f1": torchmetrics.F1Score, "ece": torchmetrics.CalibrationError}
    model.metrics = torchmetrics.MetricCollection(
        {key: kind("multiclass", num_classes=3) for key, kind in kinds.items()}
    )
    (found,) = make_trainer().validate(model, ClassificationDataModule(ROWS, rows), verbose=False)
    assert found == pytest.approx({"rows": 2, "accuracy": 0.5, "f1": 0.5, "ece": LOGITS.softmax(0)[1].item() - 0.5})


@pytest.mark.parametrize("world_size", [1, pytest.param(3, marks=pytest.mark.ranks)])
def test_means_over_rows(world_size):
    check_means() if world_size == 1 else on_ranks(world_size, check_means)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_resumed_epoch_has_the_mean_of_all_its_rows(accumulation):
    class Saving(pl.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            trainer.save_checkpoint(f"{trainer.ckpt_path and 'again'}{batch_idx}.ckpt")

    stopped = make_trainer(max_steps=1, accumulate_grad_batches=accumulation)
    stopped.fit(Logging(log_losses), ClassificationDataModule(ROWS, batching=MaxTokens(20)))
    stopped.save_checkpoint("stopped.ckpt")
    for path in None, "None2.ckpt", "again3.ckpt", "stopped.ckpt":
        trainer = make_trainer(max_epochs=1, accumulate_grad_batches=accumulation, callbacks=[Saving()])
        trainer.fit(Logging(log_losses), ClassificationDataModule(ROWS, batching=MaxTokens(20)), ckpt_path=path)
        for kind in "plain", "constant", "reduced":
            assert trainer.callback_metrics[f"train/{kind}_epoch"].item() == pytest.approx(true_loss(ROWS))


def test_a_mean_goes_by_tokens_where_the_loss_does_unless_it_is_given_rows():
    def log(model, batch):
        labels = batch["labels"][:, 1:]
        model.log("by_token", labels[labels >= 0].float().mean())
        model.log("by_row", batch.indices.float().mean(), batch_size=batch.num_rows)

    rows = [{"text": text} for text in sentences(11)]
    data = CausalLMDataModule(rows, rows, text="text", batching=MaxTokens(48))
    labels = torch.cat([batch["labels"][:, 1:].flatten() for batch in data.val_dataloader()])
    (found,) = make_trainer().validate(Logging(log), data, verbose=False)
    assert found == pytest.approx({"by_token": labels[labels >= 0].float().mean().item(), "by_row": 5})


def test_an_accuracy_that_counts_filler_rows_is_refused():
    data = ClassificationDataModule(ROWS, ROWS, batching=Buckets(1, batch_size=16, static_shapes=True))
    model = Logging(lambda model, batch: model.log("accuracy", (batch["labels"] == 0).float().mean()))
    with pytest.raises(ValueError, match=r"5 of them are filler.*batch_size=batch\.num_rows"):
        make_trainer().validate(model, data)
