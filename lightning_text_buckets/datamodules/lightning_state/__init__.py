"""The uses of Lightning's private state by the DataModules and the callbacks.

``tests/datamodules/test_lightning_facts.py`` pins the facts that they rely on.
"""

from .edits import intercept, write
from .loaders import (
    combine_like_train_loaders,
    first_val_loader,
    forget_loaders,
    forgo_validation,
    has_validation_step,
    load_train_loader,
    train_loaders,
)
from .logs import log_alone, logged_metric, logger_step, logs_this_batch, results_of_loops, set_epoch_value
from .namespaces import Callback, LightningDataModule
from .progress import (
    Progress,
    batches_done,
    loaded_checkpoint,
    plateau_steps_due,
    read_progress,
    saved_loader_states,
    settle_restart,
)
from .run import TrainerRun
from .running import requested_checkpoint, running_trainer, saving
from .spawning import CallbackWithFindings
from .steps import (
    batch_pulled_by_step,
    communication_states,
    gradient_scaler,
    hidden_from_run,
    move_batch,
    renew_ddp,
    renew_optimizers,
    step_arguments,
)

__all__ = [
    "Callback",
    "CallbackWithFindings",
    "LightningDataModule",
    "Progress",
    "TrainerRun",
    "batch_pulled_by_step",
    "batches_done",
    "combine_like_train_loaders",
    "communication_states",
    "first_val_loader",
    "forget_loaders",
    "forgo_validation",
    "gradient_scaler",
    "has_validation_step",
    "hidden_from_run",
    "intercept",
    "load_train_loader",
    "loaded_checkpoint",
    "log_alone",
    "logged_metric",
    "logger_step",
    "logs_this_batch",
    "move_batch",
    "plateau_steps_due",
    "read_progress",
    "renew_ddp",
    "renew_optimizers",
    "requested_checkpoint",
    "results_of_loops",
    "running_trainer",
    "saved_loader_states",
    "saving",
    "set_epoch_value",
    "settle_restart",
    "step_arguments",
    "train_loaders",
    "write",
]
