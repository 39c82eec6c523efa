"""What SLURM and torchrun tell a process: its rank, and which run it goes on with. This imports no torch."""

import hashlib
import itertools
import os
import socket
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ATTEMPT_KEY = "ltb_start"  # in a checkpoint


def launched_rank() -> int:
    """This process's rank as its launcher gave it, or some positive number on any rank but the first."""
    names = ["RANK", "LOCAL_RANK", "NODE_RANK", *(["SLURM_PROCID"] if slurm_tasks() > 1 else [])]
    return max(int(os.environ.get(name, 0)) for name in names)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def slurm_tasks() -> int:
    """The number of SLURM's tasks, where Lightning takes them for the ranks, and otherwise 0."""
    if under_torchrun() or os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        return 0
    return int(os.environ.get("SLURM_NTASKS", 0))


def lacks_srun() -> bool:
    """Whether this is the script that sbatch runs, which is one process however many tasks the job has."""
    return slurm_tasks() > 1 and os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ


def slurm_job() -> str | None:
    """The job's id as ``squeue`` shows it."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def port_setting(sweep_job: int = 0) -> dict[str, str]:
    """A port for each step of a SLURM job. Lightning's depends on the job alone, so steps would share it."""
    if slurm_tasks() < 2 or "MASTER_PORT" in os.environ:
        return {}
    job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return {"MASTER_PORT": str(15_000 + (job + 1009 * step + 101 * sweep_job) % 10_000)}


@dataclass(frozen=True)
class JobAttempt:
    """One attempt at a command that SLURM or torchrun may start again.

    Attributes:
        name: The job and the command line, which every restart shares.
        requeues: How often SLURM has requeued the job.
        parent: Shared by the restarts of one torchrun, and by nothing else.
    """

    name: str
    requeues: int
    parent: str

    @classmethod
    def detect(cls, arguments: Sequence[str]) -> "JobAttempt | None":
        job, parent = slurm_job(), _torchrun_id() if under_torchrun() else uuid.uuid4().hex
        if job is not None:
            task = "" if under_torchrun() else os.environ.get("SLURM_PROCID", "0")
            return cls(
                f"slurm-{job}-{_digest(task, *arguments)}", int(os.environ.get("SLURM_RESTART_COUNT", 0)), parent
            )
        return cls(f"torchrun-{_digest(parent, *arguments)}", 0, parent) if under_torchrun() else None

    def continues(self, earlier: Mapping[str, Any]) -> bool:
        """Whether this is a restart of the attempt that had these attributes."""
        return earlier["name"] == self.name and (
            earlier["requeues"] < self.requeues or earlier["parent"] == self.parent
        )

    def claim_folder(self, runs: Path) -> Path:
        """The run's folder. A job that runs one command line twice gets two, and after a requeue the same two."""
        for number in itertools.count(1):
            folder = runs / (self.name if number == 1 else f"{self.name}-{number}")
            folder.mkdir(parents=True, exist_ok=True)
            claim = folder / f".start-{self.requeues}"
            try:
                with claim.open("x") as file:
                    file.write(self.parent)
                break
            except FileExistsError:
                if claim.read_text() == self.parent:
                    break
        return folder


def _torchrun_id() -> str:
    """Names one torchrun by the log folder that it made. Its own run id is often "none", or one that is used again."""
    logs, found, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")
    return _digest(socket.gethostname(), logs if found else str(os.getppid()))


def _digest(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]
