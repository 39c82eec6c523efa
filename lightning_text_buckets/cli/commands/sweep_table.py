"""What a sweep learns from its jobs, and the table that it ends with. This imports no torch."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hydra.errors import CompactHydraException
from omegaconf import DictConfig, ListConfig

from lightning_text_buckets.cli.commands.tables import print_table
from lightning_text_buckets.common.spreadsheets import write_rows

_REPEATS = {"data.fold", "seed", "data.seed"}  # jobs that differ in these alone measure the same thing


class Job(NamedTuple):
    """One job of a sweep: its overrides as they were typed, its folder, and whether it ended well."""

    overrides: list[str]
    folder: Path
    succeeded: bool


def optimized_value(job: Job, config: DictConfig) -> float | list[float] | None:
    """The job's score by ``optimized_metric``. A list of names gives a list of scores."""
    if (chosen := config.get("optimized_metric")) is None:
        return None
    names, metrics = list(chosen) if isinstance(chosen, ListConfig) else [chosen], _metrics_of(job)
    if missing := [str(name) for name in names if name not in metrics]:
        raise CompactHydraException(
            f"optimized_metric: the job in {job.folder} has no {', '.join(missing)}. It has {', '.join(metrics)}."
        )
    return [metrics[name] for name in names] if isinstance(chosen, ListConfig) else metrics[chosen]


def conclude_sweep(jobs: Sequence[Job], folder: Path) -> None:
    """Print the overrides that vary and the metrics of each job, and write the same to ``results.csv``."""
    settings = [dict(each.partition("=")[::2] for each in job.overrides) for job in jobs]
    keys = [key for key in _keys_of(settings) if len({each.get(key) for each in settings}) > 1]
    metrics = list(map(_metrics_of, jobs))
    names = [name for name in _keys_of(metrics) if name.startswith(("val", "test"))]
    rows: list[list[Any]] = [
        [f"{number}{'' if job.succeeded else ' (failed)'}", *map(own.get, keys), *map(found.get, names)]
        for number, (job, own, found) in enumerate(zip(jobs, settings, metrics, strict=True))
    ]
    header = ["job", *keys, *names]
    write_rows(folder / "results.csv", [header, *rows])
    if (
        keys
        and {key.lstrip("+") for key in keys} <= _REPEATS
        and all(name in each for each in metrics for name in names)
    ):
        columns = [[each[name] for each in metrics] for name in names]
        rows.append(["mean", *[None] * len(keys), *map(statistics.fmean, columns)])
        rows.append(["std", *[None] * len(keys), *map(_deviation, columns)])
    print()
    print_table([header, *([_shown(cell) for cell in row] for row in rows)])
    print(f"The table is in {folder / 'results.csv'}")


def _metrics_of(job: Job) -> dict[str, float]:
    file = job.folder / "metrics.json"
    return json.loads(file.read_bytes()) if job.succeeded and file.exists() else {}


def _keys_of(mappings: Sequence[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for each in mappings for key in each))


def _deviation(values: list[float]) -> float:
    """``statistics.stdev`` raises for the NaN of a run that diverged."""
    mean = statistics.fmean(values)
    return (sum((value - mean) ** 2 for value in values) / (len(values) - 1)) ** 0.5


def _shown(cell: Any) -> str:
    return f"{cell:.4f}" if isinstance(cell, float) else cell or ""
