"""Starts a command under Hydra, in a way that suits DDP, sweeps and checkpoints."""

import gc
import os
import signal
import subprocess
import sys
import warnings
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_text_buckets.cli.cluster import launchers
from lightning_text_buckets.cli.commands.errors import FULL_ERROR, short_errors
from lightning_text_buckets.cli.commands.run_folders import FolderGuard
from lightning_text_buckets.cli.commands.sweep_table import Job, conclude_sweep, optimized_value
from lightning_text_buckets.cli.config import saved_config
from lightning_text_buckets.cli.config.interpolations import escaped
from lightning_text_buckets.cli.config.overrides import as_typed
from lightning_text_buckets.cli.config.pretrained import with_pretrained_groups
from lightning_text_buckets.cli.config.redaction import redact_text, redacting_hydra, withholding_environment

_SCORING = ("train", "test")  # the commands that write metrics.json
# Advice from Lightning that does not apply to a run of ours.
_NEEDLESS_WARNINGS = (
    r".*isinstance\(treespec, LeafSpec\)",
    r"Experiment logs directory .* exists and is not empty",
    r"The number of training batches .* is smaller than the logging interval",
    r"Using `DistributedSampler` with the dataloaders",
    r"torch.distributed is disabled, unavailable or uninitialized",
)


def launch(command: str) -> None:
    """Run the job called ``command`` on the config that ``conf/<command>.yaml`` and the command line make."""
    full_error = os.environ.get(FULL_ERROR, "0")
    arguments = sys.argv[1:]
    attempt = launchers.JobAttempt.detect(arguments)

    swept: list[Job] = []

    @cache  # Hydra asks many times
    def run_folder(dated: str) -> str:
        return dated if attempt is None else str(attempt.claim_folder(Path(dated).parent))

    def run(config: DictConfig) -> float | list[float] | None:
        os.environ[FULL_ERROR] = full_error
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            _run_apart(command, swept)
            return optimized_value(swept[-1], config) if command in _SCORING else None
        if launchers.slurm_tasks() > 1 and _has_one_device(config):
            _run_as_only_task(command, arguments)
        os.environ.update(launchers.port_setting())
        # Lightning starts the other ranks with these and appends overrides, which Hydra takes only after options.
        sys.argv[1:] = _job_arguments()
        sys.path.append(str(Path.cwd()))  # for the user's own models
        for message in _NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        model_target = OmegaConf.select(config, "model._target_", throw_on_resolution_failure=False)
        with withholding_environment(config), short_errors(f"ltb-{command}", str(model_target)):
            job = _import_job(command)
            job.run(config, attempt) if command == "train" else job.run(config)
        return None

    with short_errors(f"ltb-{command}"), FolderGuard(command, attempt), redacting_hydra():
        sys.argv[1:] = with_pretrained_groups(command, sys.argv[1:])
        config_name = saved_config.choose_config(command, sys.argv[1:])
        OmegaConf.register_new_resolver("ltb_run_folder", run_folder, replace=True)
        if launchers.launched_rank():  # each rank would make a run folder of its own
            sys.argv[1:] = _with_overrides(sys.argv[1:], "hydra.run.dir=.", "hydra.output_subdir=null")
        os.environ[FULL_ERROR] = "1"  # until the job starts, so that Hydra's errors too come here
        try:
            hydra.main(f"pkg://{saved_config.CONFIG_PACKAGE}", config_name, version_base="1.3")(run)()
        finally:
            if swept and command in _SCORING and not launchers.launched_rank():
                conclude_sweep(
                    swept, Path(os.path.commonpath([swept[0].folder.parent, *(job.folder for job in swept)]))
                )


@cache
def _import_job(command: str) -> ModuleType:
    """Late, since torch takes seconds to import and --help needs none. Half of them would go to collecting garbage."""
    gc.disable()
    try:
        return import_module(f"{__package__}.commands.{command}")
    finally:
        gc.freeze()
        gc.enable()


def _has_one_device(config: DictConfig) -> bool:
    trainer = config.get("trainer") or {"devices": 1}
    return (trainer.get("devices"), trainer.get("num_nodes", 1), trainer.get("strategy", "auto")) == (1, 1, "auto")


def _run_as_only_task(command: str, arguments: list[str]) -> None:
    """SLURM's tasks are no ranks of a run on one device: each is a run, and needs a folder like the first."""
    is_first = not launchers.launched_rank()
    os.environ.update(SLURM_NTASKS="1", RANK="0")  # Lightning's loggers write only on rank 0
    if not is_first:
        os.execv(sys.executable, _command_line(command, arguments))


def _command_line(command: str, arguments: list[str]) -> list[str]:
    return [sys.executable, "-m", f"{__package__}.{command}", *arguments]


def _with_overrides(arguments: list[str], *overrides: str) -> list[str]:
    """Hydra wants its overrides side by side, and the last of two wins."""
    places = [place for place, argument in enumerate(arguments, 1) if "=" in argument and argument[0] != "-"]
    end = max(places, default=len(arguments))
    return [*arguments[:end], *overrides, *arguments[end:]]


def _job_arguments() -> list[str]:
    """The command line that runs this job alone, in its folder."""
    settings = HydraConfig.get()
    options = [f"--config-name={settings.job.config_name}"]
    for source in settings.runtime.config_sources:
        if source.provider == "command-line":
            options.append(f"--config-dir={source.path}")
        elif source.provider == "main":
            options.append(f"--config-path={'pkg://' if source.schema == 'pkg' else ''}{source.path}")
    folder = escaped(settings.runtime.output_dir).replace("'", r"\'")
    return [*options, *as_typed("hydra"), *as_typed("task"), "hydra.mode=RUN", f"hydra.run.dir='{folder}'"]


def _run_apart(command: str, swept: list[Job]) -> None:
    """Give a sweep's job a process of its own: DDP starts its ranks by running the whole command again."""
    if launchers.under_torchrun():
        raise CompactHydraException(
            f"A sweep cannot run under torchrun. On one machine, run `ltb-{command} -m trainer=ddp ...`; "
            "on several, start torchrun once for each job."
        )
    settings = HydraConfig.get()
    shown = list(map(redact_text, as_typed("task")))
    print(f"Job {settings.job.num}: {' '.join(shown)}", flush=True)
    environment = os.environ | launchers.port_setting(int(settings.job.num))
    job = subprocess.Popen(_command_line(command, _job_arguments()), env=environment)
    received = []

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        job.send_signal(number)

    numbers = [signal.SIGTERM, *([signal.SIGUSR1] if launchers.slurm_job() else [])]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    status = job.wait()
    swept.append(Job(shown, Path(settings.runtime.output_dir), succeeded=not status))
    for number, handler in before.items():
        signal.signal(number, handler)
    if received:  # the job has saved its checkpoint, and no other must start
        sys.exit(128 + received[0])
    if status:
        raise CompactHydraException(f"The job in {settings.runtime.output_dir} failed with status {status}.")
