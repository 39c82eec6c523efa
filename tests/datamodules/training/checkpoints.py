"""Checkpoints saved from every hook, and the check that each resumes as the unbroken run went on."""

from pathlib import Path

import pytorch_lightning as pl
import torch

from tests.ranks import make_trainer
from tests.toys import Toy

HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
)


class SaveEverywhere(pl.Callback):
    def __init__(self, folder, hooks=HOOKS):
        self.saved = []  # (path, batches trained, validations finished)
        self.validations = 0
        for hook in HOOKS:
            setattr(self, hook, self._saver(Path(folder), hook, hook in hooks))

    def _saver(self, folder, hook, wanted):
        def save(trainer, model, *_):
            if trainer.sanity_checking:
                return
            self.validations += hook == "on_validation_end"
            if wanted:
                path = folder / f"{len(self.saved)}-{hook}.ckpt"
                trainer.save_checkpoint(path, weights_only=False)
                self.saved.append((path, len(model.seen), self.validations))

        return save


def fit(data, checkpoint=None, model=None, **options):
    model = model or Toy(schedule=True)
    make_trainer(**{"num_sanity_val_steps": 0, **options}).fit(model, data, ckpt_path=checkpoint)
    return model


def check_every_resume(make_data, folder, options, hooks=HOOKS):
    saver = SaveEverywhere(folder, hooks)
    unbroken = fit(make_data(), callbacks=[saver], **options)
    accumulate = options.get("accumulate_grad_batches", 1)
    for path, trained, validations in saver.saved:
        torch.load(path, weights_only=True)
        resumed = fit(make_data(), path, **options)
        first = len(unbroken.seen) - len(resumed.seen)
        assert resumed.seen == unbroken.seen[first:], path.name
        assert trained - accumulate < first <= trained, path.name
        assert resumed.weights() == unbroken.weights(), path.name
        # Validation is neither skipped nor cut short. It runs again only after batches that do.
        count = len(resumed.validated)
        assert resumed.validated == unbroken.validated[len(unbroken.validated) - count :], path.name
        finished = "max_steps" in options and not resumed.seen
        if first == trained and path.name.split("-")[1] != "on_validation_batch_end.ckpt" and not finished:
            assert count == len(unbroken.validated) - validations, path.name
    return len(saver.saved)
