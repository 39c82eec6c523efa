"""The job of ``ltb-predict``."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from lightning_text_buckets.callbacks.ordered_predictions import OrderedPredictions
from lightning_text_buckets.cli.commands.evaluation import restored_data, trainer_to_evaluate
from lightning_text_buckets.cli.commands.inputs import checked_output
from lightning_text_buckets.cli.config.build import build_model, flag, prepare
from lightning_text_buckets.cli.config.overrides import typed_values, was_typed
from lightning_text_buckets.cli.namespaces import is_overridden
from lightning_text_buckets.datamodules.base import TextDataModule


class _Writer(OrderedPredictions):
    """An interrupted file is taken up only with the same options of the model, and the same seed."""

    def __init__(self, config: DictConfig, data: TextDataModule) -> None:
        super().__init__(checked_output(config, data), scores=flag(config, "scores"), keep=False)
        self._typed = {key: str(value) for key, value in typed_values().items() if key.startswith("model")}
        self._seed = config.seed

    def job_options(self) -> Any:
        return super().job_options() | self._typed | {"seed": self._seed}

    def earlier_paths(self) -> list[Path]:
        """By default each run has a new folder, so the command that is run again looks in the others, latest first."""
        assert self.path is not None
        runs = self.path.resolve().parent.parent
        if was_typed("output") or runs != Path("runs").resolve():
            return []
        return [folder / self.path.name for folder in sorted(runs.iterdir(), reverse=True)]


def run(config: DictConfig) -> None:
    if OmegaConf.select(config, "batching.static_shapes") and not was_typed("batching.static_shapes"):
        config.batching.static_shapes = False  # nothing is compiled, and all rows would be one chunk
    data = restored_data(config, "predict")
    writer = _Writer(config, data)
    trainer, model = trainer_to_evaluate(config, writer), build_model(config, data)
    prepare(data, "predict")
    try:
        trainer.predict(model, datamodule=data, ckpt_path=config.ckpt_path, weights_only=True, return_predictions=False)
    except (AttributeError, TypeError) as error:
        if is_overridden("predict_step", model):
            raise
        raise ValueError(
            f"{type(model).__name__} has no predict_step, and its forward does not take a batch ({error}). Add a "
            "predict_step that returns one value for each row."
        ) from None
    if trainer.is_global_zero:
        print(f"The predictions are in {writer.path}")
