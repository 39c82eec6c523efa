"""A Trainer's launcher and cluster, and how the commands take over signals and restarts."""

from typing import Any

import pytorch_lightning as pl
from lightning_fabric.plugins.environments.cluster_environment import ClusterEnvironment

from lightning_text_buckets.datamodules.lightning_state.edits import write


def _nothing(*_: object) -> None:
    """Unlike a lambda, it can be pickled for the ranks of ``ddp_spawn``."""


def leave_signals_alone(trainer: pl.Trainer) -> None:
    """Keep a new Trainer from handling signals.

    Its handlers save and broadcast wherever the signal finds a rank, such as halfway through an optimizer's step.
    """
    write(trainer._signal_connector, register_signal_handlers=_nothing)


def ignore_hpc_checkpoints(trainer: pl.Trainer) -> None:
    """Keep a new Trainer under SLURM from loading an ``hpc_ckpt_*`` that lies in its folder, even to test."""
    write(trainer._checkpoint_connector, _CheckpointConnector__max_ckpt_version_in_folder=_nothing)


def cluster_environment(trainer: pl.Trainer) -> ClusterEnvironment:
    """The cluster that the Trainer found or was given, which the strategy for one device does not keep."""
    return trainer._accelerator_connector.cluster_environment


def spawns_ranks(trainer: pl.Trainer) -> bool:
    """Whether the ranks get a copy of the Trainer, as under ``ddp_spawn``, and do not run the program themselves."""
    return hasattr(trainer.strategy.launcher, "_start_method")  # in either of Lightning's namespaces


def waits_for_spawned_ranks(trainer: pl.Trainer) -> bool:
    """Whether this is the parent process of ``ddp_spawn``, and its ranks are running."""
    launcher: Any = trainer.strategy.launcher
    return spawns_ranks(trainer) and any(rank.is_alive() for rank in launcher.procs)
