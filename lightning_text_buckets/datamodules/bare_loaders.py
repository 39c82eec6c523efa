"""Loaders that are made outside a Trainer, and may yet be given to one: ``fit(model, data.train_dataloader())``."""

from typing import Any

from lightning_text_buckets.datamodules import lightning_state
from lightning_text_buckets.datamodules.stepping.watcher import WatchedRun
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.feed import Run


class BareRun(Run):
    """Answers for the Trainer that is using the loader, if one is, and else for plain PyTorch."""

    @property
    def rank(self) -> int:
        return _current_run().rank

    @property
    def world_size(self) -> int:
        return _current_run().world_size

    @property
    def processes(self) -> int:
        return _current_run().processes

    @property
    def pins(self) -> bool:
        return _current_run().pins

    def on_iter(self, loader: Any) -> None:
        _current_run().on_iter(loader)

    def adapt(self, batch: Batch) -> Batch:
        return _current_run().adapt(batch)

    def on_epoch_start(self) -> None:
        if trainer := lightning_state.running_trainer():
            lightning_state.settle_restart(trainer.fit_loop)


def _current_run() -> Run:
    trainer = lightning_state.running_trainer()
    return Run() if trainer is None else WatchedRun(trainer)
