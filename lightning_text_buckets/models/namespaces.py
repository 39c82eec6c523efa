"""A LightningModule for the Trainer of either of Lightning's names, each of which rejects the other's classes."""

from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl

from lightning_text_buckets.datamodules.lightning_state.namespaces import PACKAGES

if TYPE_CHECKING or "lightning.pytorch" not in PACKAGES:
    from pytorch_lightning import LightningModule
else:
    import lightning.pytorch

    class _TrainersOwn:
        """The default of a method, from the package of the Trainer in use.

        A Trainer takes the other package's default for an override, and would then leave sharding to the model.
        """

        def __set_name__(self, owner: type, name: str) -> None:
            self._name = name

        def __get__(self, module: Any, owner: type | None = None) -> Any:
            is_unified = isinstance(getattr(module, "_trainer", None), lightning.pytorch.Trainer)
            package = lightning.pytorch if is_unified else pl
            return getattr(package.LightningModule, self._name).__get__(module, owner)

    class LightningModule(pl.LightningModule, lightning.pytorch.LightningModule):
        configure_model, configure_sharded_model = _TrainersOwn(), _TrainersOwn()
        optimizers, optimizer_step, lr_scheduler_step = _TrainersOwn(), _TrainersOwn(), _TrainersOwn()
        train_dataloader, val_dataloader = _TrainersOwn(), _TrainersOwn()
        test_dataloader, predict_dataloader = _TrainersOwn(), _TrainersOwn()
        on_validation_model_eval, on_validation_model_train = _TrainersOwn(), _TrainersOwn()
        on_test_model_eval, on_test_model_train = _TrainersOwn(), _TrainersOwn()


__all__ = ["LightningModule"]
