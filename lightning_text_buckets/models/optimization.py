"""Builds a model's optimizer and scheduler from partials, and describes those in plain values for checkpoints."""

import inspect
import json
import math
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_text_buckets.common.plain import plain
from lightning_text_buckets.datamodules.lightning_state import requested_checkpoint
from lightning_text_buckets.models.schedules import LinearSchedule, Schedule
from lightning_text_buckets.models.sharding import is_sharded

# A partial or a class; or its description, which is what load_from_checkpoint passes.
Factory = Callable[..., Any] | Mapping[str, Any] | None

_TOTAL_STEPS = ("total_steps", "num_training_steps")  # in torch and in transformers
_NORM = re.compile(r"Norm(?![a-z])")


class Optimization:
    """What a model was told of its optimizer. The rate and the decay may stand in the partial or beside it.

    Attributes:
        hyperparameters: The four arguments as plain values, with the rate and the decay beside the optimizer.
    """

    def __init__(
        self, optimizer: Factory, scheduler: Factory, lr: float | None, weight_decay: float | None, default_lr: float
    ) -> None:
        given = {"lr": lr, "weight_decay": weight_decay}
        if isinstance(optimizer, partial):
            keywords = dict(optimizer.keywords)
            for name, beside in given.items():
                if (inside := keywords.pop(name, None)) is not None and beside not in (None, inside):
                    raise ValueError(f"{name} is {beside} in the model and {inside} in its optimizer. Set one of them.")
                given[name] = beside if inside is None else inside
            optimizer = partial(optimizer.func, *optimizer.args, **keywords)
        self._optimizer, self._scheduler = optimizer, scheduler
        self.hyperparameters = given | {
            "lr": default_lr if given["lr"] is None and _takes(optimizer, "lr") else given["lr"],
            "optimizer": _describe("optimizer", optimizer),
            "scheduler": _describe("scheduler", scheduler),
        }

    def configure(self, model: Any) -> dict[str, Any]:
        """What ``configure_optimizers`` returns."""
        optimizer = self._make_optimizer(model)
        make, trainer = _restored("scheduler", self._scheduler, LRScheduler) or LinearSchedule, model.trainer
        parameters, options = inspect.signature(make).parameters, {}
        unset = parameters.keys() - getattr(make, "keywords", {}).keys()
        if "epochs" not in parameters.keys() - unset:  # OneCycleLR takes either
            options = {name: trainer.estimated_stepping_batches for name in _TOTAL_STEPS if name in unset}
        scheduler = make(optimizer, **options)
        if not isinstance(scheduler, Schedule) and not all(0 < steps < math.inf for steps in options.values()):
            raise ValueError("The scheduler needs the number of steps, which is unknown. Give the Trainer max_steps.")
        if isinstance(scheduler, Schedule) and options and scheduler.total_steps and trainer.max_steps == -1:
            scheduler.epoch_steps = scheduler.total_steps / trainer.max_epochs
        counts_steps = isinstance(scheduler, Schedule) or any(
            re.search("steps|step_size_up", key) for key in parameters
        )
        config = {"scheduler": scheduler, "interval": "step" if counts_steps else "epoch"}
        if isinstance(scheduler, ReduceLROnPlateau):
            config |= {"monitor": "val/loss", "frequency": trainer.check_val_every_n_epoch or 1}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _make_optimizer(self, model: Any) -> Optimizer:
        make = _restored("optimizer", self._optimizer, Optimizer) or partial(AdamW)
        values = {name: model.hparams.get(name, self.hyperparameters[name]) for name in ("lr", "weight_decay")}
        options = {name: value for name, value in values.items() if value is not None}
        if refused := [name for name in options if not _takes(make, name)]:
            raise ValueError(f"The model has a {refused[0]}, but its optimizer takes none. Leave it out.")
        if isinstance(make, partial) and make.func is AdamW and not make.keywords.keys() & {"fused", "foreach"}:
            # A fused step is several times as fast, but Lightning refuses to clip its gradients in mixed precision.
            is_plain = model.trainer.precision.endswith("-true") and not is_sharded(model) and model.device_mesh is None
            options["fused"] = (is_plain and model.device.type in ("cpu", "cuda")) or None
        parameters = list(model.parameters())
        has_no_decay = _takes(make, "lr") and not _takes(make, "weight_decay")  # and may refuse groups, as LBFGS does
        is_one_group = has_no_decay or _resumes_shards_of_one_group(model.trainer)
        optimizer = make(parameters if is_one_group else parameter_groups(model), **options)
        optimizer.register_load_state_dict_pre_hook(partial(_keep_single_group, parameters))
        return optimizer


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Norms and biases do not decay. They are known by name, since FSDP leaves every weight with one axis."""
    spared = {
        weights
        for part in model.modules()
        for name, weights in part.named_parameters(recurse=False)
        if re.search("(^|_)bias", name) or _NORM.search(type(part).__name__)
    }
    groups: list[dict[str, Any]] = [
        {"params": [each for each in model.parameters() if each not in spared]},
        {"params": [each for each in model.parameters() if each in spared], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def gradient_norm(model: nn.Module) -> Tensor | None:
    """The norm of all gradients together, or None where FSDPStrategy or DeepSpeed holds them in its own way."""
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    if not gradients or any(hasattr(each, "ds_id") or hasattr(each, "_fsdp_flattened") for each in model.parameters()):
        return None
    norms = [torch.linalg.vector_norm(each.coalesce().values() if each.is_sparse else each) for each in gradients]
    whole = [getattr(norm, "full_tensor", norm.detach)().to(norms[0].device, torch.float32) for norm in norms]
    return torch.linalg.vector_norm(torch.stack(whole))


def _keep_single_group(parameters: list[nn.Parameter], optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """A run that began with all weights in one group goes on with that."""
    if len(state["param_groups"]) == 1 < len(optimizer.param_groups):
        optimizer.param_groups[:] = [optimizer.param_groups[0] | {"params": parameters}]


def _resumes_shards_of_one_group(trainer: Any) -> bool:
    """Shards are read into the optimizer as it is made, so its groups must be theirs from the start."""
    folder = requested_checkpoint(trainer)
    if folder is None or not Path(folder, ".metadata").is_file():
        return False
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    keys = FileSystemReader(folder).read_metadata().state_dict_metadata
    return not any(".param_groups.1." in key for key in keys)


def _takes(factory: Factory, name: str) -> bool:
    return not callable(factory) or name in inspect.signature(factory).parameters


def _describe(argument: str, factory: Factory) -> dict[str, Any] | None:
    """The name and the options of a partial. The options are None where they are no plain values."""
    if factory is None or isinstance(factory, Mapping):
        return plain(factory)
    if not callable(factory):
        raise ValueError(f"{argument} must be a partial, which Hydra makes with _partial_: true, got {factory!r:.80}")
    bound = partial(factory)
    try:
        options = None if bound.args else json.loads(json.dumps(plain(bound.keywords)))
    except TypeError:
        options = None
    name = getattr(bound.func, "__qualname__", type(bound.func).__qualname__)
    return {"class": f"{bound.func.__module__}.{name}", "options": options}


def _restored(argument: str, factory: Factory, base: type) -> Callable[..., Any] | None:
    """A description may come from a checkpoint, so it gives only a subclass of ``base`` that is already imported."""
    if not isinstance(factory, Mapping):
        return factory and partial(factory)
    module, _, name = str(factory.get("class")).rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not (isinstance(found, type) and issubclass(found, base)) or factory.get("options") is None:
        raise ValueError(
            f"The {argument} {factory.get('class', factory)} cannot be made from plain values. Give the model a "
            f"partial, as in load_from_checkpoint(path, {argument}=partial(...))."
        )
    return partial(found, **factory["options"])
