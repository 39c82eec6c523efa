"""What ``batching=auto`` comes to.

Padded batches of pairs are alike in both lengths, so each step teaches an encoder-decoder to end its targets too early
or too late. Packed batches hold all lengths, and a step on them is worth one on random rows.
"""

from collections.abc import Mapping
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from lightning_text_buckets.batching import Packed
from lightning_text_buckets.cli.config.build import resolved
from lightning_text_buckets.cli.config.unused_options import has_our_target
from lightning_text_buckets.datamodules.base import TextDataModule
from lightning_text_buckets.loading.leaks import check_packing

_PADDED, _PACKED = "lightning_text_buckets.MaxTokens", "lightning_text_buckets.Packed"
_SHARED_OPTIONS = ("max_tokens", "shuffle", "sort_by", "drop_last")


def settle_batching(config: DictConfig, data: TextDataModule, model: Any, resumed: Mapping[str, Any] | None) -> bool:
    """Switch the data and the config to packing where ``batching=auto`` should, and tell whether it did.

    Args:
        resumed: The config in the checkpoint that the run goes on from, whose choice stands.
    """
    if not _is_left_to_us(config) or model.objective.logits_per != "target token":
        return False
    options, padded = resolved(config.batching), data.given_batching
    packed = Packed(width="tight", **{name: options[name] for name in _SHARED_OPTIONS if name in options})
    if packed.padded() != padded or not (_keeps_rows_apart(model, data) if resumed is None else _was_packed(resumed)):
        return False
    data.use_batching(packed)
    unresolved: Any = OmegaConf.to_container(config.batching)  # so that a checkpoint reveals no more than before
    shared = {name: unresolved[name] for name in _SHARED_OPTIONS if name in unresolved}
    config.batching = {"_target_": _PACKED, "_convert_": "all", "width": "tight", "static_shapes": False, **shared}
    return True


def _is_left_to_us(config: DictConfig) -> bool:
    """A user's own DataModule, transform or model may rely on padded batches."""
    return (
        HydraConfig.get().runtime.choices.get("batching") == "auto"
        and OmegaConf.select(config, "batching._target_") == _PADDED
        and "batching" in config.data
        and OmegaConf.is_interpolation(config.data, "batching")
        and has_our_target(config.data)
        and has_our_target(config.model)
        and config.data.get("transform") is None
    )


def _was_packed(saved: Mapping[str, Any]) -> bool:
    return bool((saved.get("batching") or {}).get("_target_") == _PACKED)


def _keeps_rows_apart(model: Any, data: TextDataModule) -> bool:
    """Try the longest rows beside others. The batches are small, since the model is not yet on its accelerator."""
    padded, longest = data.given_batching, max((length for length, _ in data.longest_rows("train").values()), default=0)
    data.use_batching(Packed(2 * longest, width=None) if longest else Packed(width="tight"))
    try:
        crowded = [batch for batch in data.train_dataloader().sampler.worst_batches() if batch.num_rows > 1]
        for batch in crowded:
            check_packing(model, batch.to(model.device))
    except (ValueError, RuntimeError):  # the second comes from kernels that a CPU lacks
        return False
    finally:
        data.use_batching(padded)
    return bool(crowded)
