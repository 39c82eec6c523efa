"""Lightning ships as ``pytorch_lightning`` and as ``lightning.pytorch``, and each Trainer refuses the other's classes.

A command runs the Trainer of its model's namespace. So it takes Lightning's classes from here: ``Callback`` and
``CheckpointCallback`` to subclass, and the others, which are unions of both namespaces' classes, for ``isinstance``.
"""

import operator
import re
from functools import reduce
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from lightning_text_buckets.datamodules.lightning_state import Callback as Callback

STANDALONE, UNIFIED = "pytorch_lightning", "lightning.pytorch"
_FABRICS = {STANDALONE: "lightning_fabric", UNIFIED: "lightning.fabric"}
_PREFIX = re.compile(r"^(?:pytorch_lightning|lightning\.pytorch)(?=\.)|^lightning(?=\.Trainer$)")
_FABRIC_PREFIX = re.compile(r"^lightning[._]fabric(?=\.)")


def namespaces_of(kind: type) -> list[str]:
    """The namespaces that a class inherits from. This package's models and callbacks have all that are installed."""
    return [name for name in _FABRICS if any(each.__module__.startswith(f"{name}.") for each in kind.__mro__)]


def _classes(name: str) -> tuple[Any, ...]:
    return tuple(resolve_name(f"{namespace}.{name}") for namespace in namespaces_of(Callback))


def _either(name: str) -> Any:
    return reduce(operator.or_, _classes(name))


if TYPE_CHECKING:
    from lightning_fabric.plugins.environments.slurm import SLURMEnvironment as SLURMEnvironment
    from pytorch_lightning import LightningModule as LightningModule
    from pytorch_lightning.callbacks import (
        Checkpoint as Checkpoint,
        EarlyStopping as EarlyStopping,
        ModelCheckpoint as ModelCheckpoint,
    )
    from pytorch_lightning.strategies import (
        FSDPStrategy as FSDPStrategy,
        ModelParallelStrategy as ModelParallelStrategy,
        ParallelStrategy as ParallelStrategy,
    )

    CheckpointCallback = Checkpoint
else:
    LightningModule = _either("LightningModule")
    Checkpoint = _either("callbacks.Checkpoint")
    EarlyStopping = _either("callbacks.EarlyStopping")
    ModelCheckpoint = _either("callbacks.ModelCheckpoint")
    SLURMEnvironment = _either("plugins.environments.SLURMEnvironment")
    FSDPStrategy = _either("strategies.FSDPStrategy")
    ModelParallelStrategy = _either("strategies.ModelParallelStrategy")
    ParallelStrategy = _either("strategies.ParallelStrategy")

    class CheckpointCallback(*_classes("callbacks.Checkpoint")):
        pass


def in_namespace(target: str, namespace: str) -> str:
    """The dotted name of one of Lightning's classes in ``namespace``. Any other name stays as it is."""
    return _FABRIC_PREFIX.sub(_FABRICS[namespace], _PREFIX.sub(namespace, target))


def lightning_class(name: str, beside: object) -> Any:
    """The class, such as ``callbacks.ModelCheckpoint``, of the namespace that ``beside`` belongs to."""
    return resolve_name(f"{namespaces_of(type(beside))[0]}.{name}")


def is_overridden(hook: str, model: object) -> bool:
    """Lightning's function, for a model of either namespace."""
    return bool(lightning_class("utilities.model_helpers.is_overridden", model)(hook, model))
