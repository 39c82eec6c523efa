"""The job of ``ltb-predict``."""

from omegaconf import DictConfig

from lightning_text_buckets.callbacks.ordered_predictions import OrderedPredictions
from lightning_text_buckets.cli.commands.evaluation import restored_data, trainer_to_evaluate
from lightning_text_buckets.cli.commands.inputs import checked_output
from lightning_text_buckets.cli.config.build import build_model, flag, prepare
from lightning_text_buckets.cli.namespaces import is_overridden


def run(config: DictConfig) -> None:
    data = restored_data(config, "predict")
    writer = OrderedPredictions(checked_output(config, data), scores=flag(config, "scores"))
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
