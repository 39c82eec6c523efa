"""Keeps a command out of a folder that another run has used, or is using. This imports no torch."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from lightning_text_buckets.cli.cluster.launchers import ATTEMPT_KEY, JobAttempt, launched_rank
from lightning_text_buckets.cli.config.interpolations import escaped
from lightning_text_buckets.cli.config.redaction import CONFIG_HEADER
from lightning_text_buckets.cli.config.saved_config import read_checkpoint
from lightning_text_buckets.common.atomic import atomic_write, remove_unfinished
from lightning_text_buckets.common.locks import try_lock

_CHECKPOINTS = ("last.ckpt", "last.ckpt.old", "best/*.ckpt", "checkpoints/*.ckpt")
_RESULTS = (*_CHECKPOINTS, "metrics.json", "model")
_OUTPUTS = {"predict": "predictions.jsonl", "report": "report.png"}
_ATTEMPT_FILE = ".attempt.json"


class FolderGuard(Callback):
    """Claims the folder of a run or a sweep before Hydra writes to it, and holds it until the ``with`` block ends."""

    _active: ClassVar["FolderGuard | None"] = None

    def __init__(self, command: str, attempt: JobAttempt | None) -> None:
        self._command, self._attempt = command, attempt
        self._locks = ExitStack()
        self._swept_outputs: set[Path] = set()

    @classmethod
    def active(cls) -> Callback:
        """What ``hydra.callbacks`` builds."""
        return cls._active or Callback()

    def __enter__(self) -> None:
        FolderGuard._active = None if launched_rank() or self._command == "prepare" else self  # which has no folder

    def __exit__(self, *_: object) -> None:
        FolderGuard._active = None
        self._locks.close()

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with self._stopping_on_error(), _hydra_resolver(config):
            if self._command == "train" and (interrupted := _interrupted_run(config)):
                with read_write(config.hydra):
                    config.hydra.run.dir = escaped(str(interrupted))
            folder = Path(config.hydra.run.dir)
            if self._command in _OUTPUTS:
                self._claim_output(config, folder)
                return
            self._lock(folder)
            resumed = config.get("ckpt_path") if self._command == "train" else None
            # To resume from an earlier checkpoint would replace the latest.
            latest = list(_find([folder], _CHECKPOINTS[:2])) or _find([folder], _CHECKPOINTS)
            if resumed is None or Path(str(resumed)).resolve() not in map(Path.resolve, latest):
                self._refuse_if_used(folder, _find([folder], _RESULTS), "hydra.run.dir")
                self._refuse_other_config(folder)
            self._take_over(folder)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with self._stopping_on_error():
            folder = Path(config.hydra.sweep.dir)
            self._lock(folder)
            was_swept = any(_find([folder], ("multirun.yaml", "results.csv")))
            jobs = folder.glob("**/") if was_swept else (each for each in folder.iterdir() if each.name.isdigit())
            self._refuse_if_used(folder, _find([folder, *jobs], (*_RESULTS, *_OUTPUTS.values())), "hydra.sweep.dir")
            self._take_over(folder)

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        if config.hydra.mode != RunMode.MULTIRUN or self._command not in _OUTPUTS:
            return
        with self._stopping_on_error():
            if (output := Path(str(config.output)).resolve()) in self._swept_outputs:
                raise FileExistsError(
                    f"An earlier job of this sweep wrote {output}. Leave output= out, and each job writes to its own "
                    "folder."
                )
            self._swept_outputs.add(output)

    def _claim_output(self, config: DictConfig, folder: Path) -> None:
        """An output may lie beside the results of another run. One that the user names is replaced."""
        is_named = "output" in _typed_keys(config)
        if not is_named:
            self._lock(folder)
            self._refuse_if_used(folder, _find([folder], [_OUTPUTS[self._command]]), "hydra.run.dir")
        if any(_find([folder], (*_RESULTS, ".hydra") if is_named else _RESULTS)):
            with read_write(config.hydra):
                config.hydra.output_subdir = None  # which holds the record of the other run
        elif not is_named:
            self._take_over(folder)

    def _lock(self, folder: Path) -> None:
        self._locks.enter_context(_locked(folder))

    def _refuse_if_used(self, folder: Path, results: Iterator[Path], key: str) -> None:
        if (result := next(results, None)) is None or self._is_restart(folder):
            return
        advice = f"Choose another {key}, or remove the folder."
        if self._command == "train" and (folder / "last.ckpt").exists():
            advice += f" To go on with that run, add ckpt_path={folder / 'last.ckpt'}."
        raise FileExistsError(f"{folder} is the folder of another run: it already has {result}. {advice}")

    def _refuse_other_config(self, folder: Path) -> None:
        file = folder / "config.yaml"
        is_other = file.exists() and not file.read_text("utf-8", "replace").startswith(CONFIG_HEADER)
        if is_other and not self._is_restart(folder):
            raise FileExistsError(f"The run would replace {file}. Choose another hydra.run.dir, or move that file.")

    def _is_restart(self, folder: Path) -> bool:
        if self._attempt is None:
            return False
        if folder.name.startswith(self._attempt.name):  # which claim_folder gave to no other
            return True
        if (folder / _ATTEMPT_FILE).exists():
            return self._attempt.continues(json.loads((folder / _ATTEMPT_FILE).read_bytes()))
        saved = (read_checkpoint(str(path)).get(ATTEMPT_KEY) for path in _find([folder], _CHECKPOINTS))
        return any(map(self._attempt.continues, filter(None, saved)))

    def _take_over(self, folder: Path) -> None:
        for each in folder, folder / "best":
            remove_unfinished(each)
        if self._attempt is None:
            (folder / _ATTEMPT_FILE).unlink(missing_ok=True)
            return
        with atomic_write(folder / _ATTEMPT_FILE) as file:
            file.write_text(json.dumps(asdict(self._attempt)))

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        """Hydra would turn a callback's exception into a warning, and run the job."""
        try:
            yield
        except Exception as error:
            sys.exit(f"ltb-{self._command}: error: {error}")


def _interrupted_run(config: DictConfig) -> Path | None:
    """The folder in which ``ltb-train ckpt_path=RUN/last.ckpt`` goes on. Other settings make it another run."""
    is_bare = _typed_keys(config) - {"trust_checkpoint"} == {"ckpt_path"}
    if not is_bare or config.hydra.job.config_name != "train_from_checkpoint":
        return None
    checkpoint = Path(str(config.ckpt_path))
    folder = checkpoint.parent.resolve()
    is_unfinished = (folder / "config.yaml").exists() and not (folder / "metrics.json").exists()
    is_own = folder.is_relative_to(Path.cwd()) and os.access(folder, os.W_OK)
    if checkpoint.name != "last.ckpt" or not (is_unfinished and is_own):
        return None
    # A link in a folder from elsewhere would choose a place to write.
    return None if any(map(Path.is_symlink, _find([folder], ("*", ".hydra/*", "best/*")))) else folder


def _typed_keys(config: DictConfig) -> set[str]:
    """The typed keys of the job's settings, and of its folder."""
    typed: Any = OmegaConf.to_container(config.hydra.overrides)
    keys = {each.partition("=")[0].lstrip("+") for each in (*typed["task"], *typed["hydra"])}
    return {key for key in keys if key == "hydra.run.dir" or not key.startswith("hydra.")}


def _find(folders: Iterable[Path], patterns: Iterable[str]) -> Iterator[Path]:
    return (path for folder in folders for pattern in patterns for path in folder.glob(pattern))


@contextmanager
def _hydra_resolver(config: DictConfig) -> Iterator[None]:
    """Let the folder's name use ``${hydra:...}``, which Hydra sets up only for the job."""
    before = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system ends this lock with its process, however that ends, and a forked worker does not inherit it."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.resolve() / ".lock"
    with path.open("a") as file:
        if not (try_lock(file.fileno()) and path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
            raise BlockingIOError(f"Another run is using {folder} now. Wait for it, or choose another folder.")
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
