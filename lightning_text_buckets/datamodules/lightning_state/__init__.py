"""The uses of Lightning's private state by the DataModules, the callbacks and the commands.

``tests/datamodules/test_lightning_facts.py`` pins the facts that they rely on.
"""

from .cluster import (
    cluster_environment as cluster_environment,
    ignore_hpc_checkpoints as ignore_hpc_checkpoints,
    leave_signals_alone as leave_signals_alone,
    spawns_ranks as spawns_ranks,
    waits_for_spawned_ranks as waits_for_spawned_ranks,
)
from .edits import intercept as intercept, write as write
from .loaders import (
    combine_like_train_loaders as combine_like_train_loaders,
    first_val_loader as first_val_loader,
    forget_loaders as forget_loaders,
    forgo_validation as forgo_validation,
    has_validation_step as has_validation_step,
    load_train_loader as load_train_loader,
    train_loaders as train_loaders,
)
from .logs import (
    log_alone as log_alone,
    logged_metric as logged_metric,
    logger_step as logger_step,
    logs_this_batch as logs_this_batch,
    results_of_loops as results_of_loops,
    set_epoch_value as set_epoch_value,
)
from .namespaces import Callback as Callback, LightningDataModule as LightningDataModule
from .progress import (
    Progress as Progress,
    batches_done as batches_done,
    loaded_checkpoint as loaded_checkpoint,
    plateau_steps_due as plateau_steps_due,
    read_progress as read_progress,
    saved_loader_states as saved_loader_states,
    settle_restart as settle_restart,
)
from .run import TrainerRun as TrainerRun
from .running import requested_checkpoint as requested_checkpoint, running_trainer as running_trainer, saving as saving
from .spawning import CallbackWithFindings as CallbackWithFindings
from .steps import (
    batch_pulled_by_step as batch_pulled_by_step,
    communication_states as communication_states,
    gradient_scaler as gradient_scaler,
    hidden_from_run as hidden_from_run,
    move_batch as move_batch,
    renew_ddp as renew_ddp,
    renew_optimizers as renew_optimizers,
    step_arguments as step_arguments,
)
