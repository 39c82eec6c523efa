"""The job of ``ltb-test``."""

from omegaconf import DictConfig

from lightning_text_buckets.cli.cluster.launchers import launched_rank
from lightning_text_buckets.cli.commands.details import WriteDetails
from lightning_text_buckets.cli.commands.evaluation import restored_data, trainer_to_evaluate
from lightning_text_buckets.cli.commands.results import write_metrics
from lightning_text_buckets.cli.config.build import build_model, prepare, run_folder
from lightning_text_buckets.cli.config.redaction import save_config
from lightning_text_buckets.cli.namespaces import is_overridden


def run(config: DictConfig) -> None:
    data = restored_data(config, "test")
    if not launched_rank():
        save_config(config, run_folder() / "config.yaml")
    trainer, model = trainer_to_evaluate(config, WriteDetails(run_folder())), build_model(config, data)
    if not is_overridden("test_step", model):
        raise ValueError(f"{type(model).__name__} has no test_step, so it cannot be tested")
    prepare(data, "test")  # after the model is built, since that may bring the classes
    trainer.test(model, datamodule=data, ckpt_path=config.ckpt_path, weights_only=True, verbose=False)
    if trainer.is_global_zero:
        write_metrics(run_folder(), trainer.callback_metrics, data)
