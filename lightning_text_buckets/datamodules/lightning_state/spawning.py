"""Under ``ddp_spawn``, gives the parent process what our callbacks found. Lightning sends only weights and metrics."""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl

from lightning_text_buckets.datamodules.lightning_state.edits import intercept_class
from lightning_text_buckets.datamodules.lightning_state.namespaces import Callback

_LAUNCHER = "strategies.launchers.multiprocessing._MultiProcessingLauncher"
_KEY = "ltb_findings"


class CallbackWithFindings(Callback):
    """A callback whose copy in the first spawned rank reports back to the original."""

    def findings(self) -> Any:
        """Plain values, taken in the first rank when its run is over."""
        raise NotImplementedError

    def adopt(self, trainer: pl.Trainer, findings: Any) -> None:
        """Called in the parent."""
        raise NotImplementedError


def _callbacks(trainer: Any) -> list[CallbackWithFindings]:
    return [each for each in trainer.callbacks if isinstance(each, CallbackWithFindings)]


def _send(collect: Callable[..., dict[str, Any]], launcher: object, trainer: pl.Trainer) -> dict[str, Any]:
    findings = {each.state_key: each.findings() for each in _callbacks(trainer)}
    return collect(launcher, trainer) | {_KEY: findings}


def _receive(update: Callable[..., None], launcher: object, trainer: pl.Trainer, extra: dict[str, Any]) -> None:
    update(launcher, trainer, extra)
    for each in _callbacks(trainer):
        if each.state_key in extra[_KEY]:  # the model's configure_callbacks may have replaced it
            each.adopt(trainer, extra[_KEY][each.state_key])


intercept_class(f"{_LAUNCHER}.get_extra_results", _send)
intercept_class(f"{_LAUNCHER}.update_main_process_results", _receive)
