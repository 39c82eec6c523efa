"""For models whose parameters are spread over ranks, which then meet in every forward pass."""

from typing import Any

from torch import nn


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP, of either generation, or stage 3 of DeepSpeed holds any of the module's parameters."""
    by_fsdp = any(getattr(part, "_is_fsdp_managed_module", False) for part in module.modules())
    return by_fsdp or any(hasattr(weights, "ds_id") for weights in module.parameters())


def call_as_forward(module: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
    """Call a method that uses the module's parameters. ``fully_shard`` would gather them only for ``forward``."""
    if hasattr(module, "unshard") and method not in vars(module):
        from torch.distributed.fsdp import register_fsdp_forward_method  # older versions of torch lack it

        register_fsdp_forward_method(module, method)
    return getattr(module, method)(*args, **kwargs)
