import shutil

import pytest
import torch

from lightning_text_buckets import ClassificationDataModule, MaxTokens, Seq2SeqDataModule, models
from tests.models.pretrained import save_tiny
from tests.ranks import make_trainer
from tests.toys import labelled, pairs


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5"])
def test_it_trains_on_the_models_own_loss_and_reloads_without_the_original(family):
    folder = save_tiny(family)
    module, rows = (Seq2SeqDataModule, pairs(30)) if family == "t5" else (ClassificationDataModule, labelled(30))
    data = module(rows, val=rows, predict=rows, tokenizer=folder, batching=MaxTokens(200))
    model = models.HuggingFaceModel.from_data(data, folder, max_new_tokens=3, lr=0.01)
    assert all(part.training for part in model.modules())
    trainer = make_trainer(max_epochs=1)
    trainer.fit(model, data)
    assert ("val/bleu" if family == "t5" else "val/accuracy") in trainer.callback_metrics

    trainer.save_checkpoint("model.ckpt")
    shutil.rmtree(folder)
    loaded = models.HuggingFaceModel.load_from_checkpoint("model.ckpt", weights_only=True).eval()
    batch = next(iter(data.val_dataloader()))
    torch.testing.assert_close(loaded.summed_loss(batch) / batch.num_targets, model.eval().net(**batch).loss)
    assert torch.equal(loaded.predict_step(batch, 0), model.predict_step(batch, 0))
