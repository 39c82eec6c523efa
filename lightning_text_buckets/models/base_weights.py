"""Leaves out of a checkpoint the weights that are still those of the base model, and knows that base again."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from lightning_text_buckets.common.plain import digest

FINGERPRINT = "base_fingerprint"  # among a checkpoint's weights, in place of those that are left out

_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.)")


def plain_name(name: str) -> str:
    """A weight's name before its layer got an adapter."""
    return _WRAPPERS.sub("", name)


class BaseWeights:
    """The digest of each weight of a network as it was loaded. ``untrained`` names those that were drawn at random.

    Weights are compared by value, so whatever changed a frozen one, such as PiSSA or an added token, is not lost.
    """

    def __init__(self, net: nn.Module, untrained: Collection[str]) -> None:
        self._digests = {name: _digest(each) for name, each in net.state_dict().items() if name not in untrained}

    def unchanged(self, net: nn.Module, weights: Mapping[str, Tensor], prefix: str = "") -> dict[str, str]:
        """The digest of each frozen one among the network's ``weights`` that the base can give again."""
        trained = {name for name, each in net.named_parameters(remove_duplicate=False) if each.requires_grad}
        names = (name for name in net.state_dict() if name not in trained and prefix + name in weights)
        known = {prefix + name: found for name in names if (found := self._digests.get(plain_name(name)))}
        return {name: found for name, found in known.items() if _digest(weights[name]) == found}

    def left_out(self, net: nn.Module, weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """A module's ``weights``, with a fingerprint in place of the base's. The network's names have the prefix."""
        unchanged = self.unchanged(net, weights, prefix)
        kept = {name: each for name, each in weights.items() if name not in unchanged}
        return kept | {FINGERPRINT: _fingerprint(unchanged.items())}


def completes(own: Mapping[str, Tensor], saved: Mapping[str, Any]) -> bool:
    """Whether a module's ``own`` weights hold just those that were left out of the ``saved`` ones."""
    found = _fingerprint((name, _digest(each)) for name, each in own.items() if name not in saved)
    return found.tolist() == saved[FINGERPRINT].tolist()


def _digest(weights: Tensor) -> str:
    """Taken in bfloat16, so that a model may be trained in that and used in float32, or the other way round."""
    if hasattr(weights, "full_tensor"):
        raise ValueError(
            "A sharded model cannot load a checkpoint of the trained weights alone. Load it before you shard the model."
        )
    values = weights.detach().to("cpu", torch.bfloat16 if weights.is_floating_point() else None)
    return xxhash.xxh3_128_hexdigest(values.flatten().contiguous().view(torch.uint8).numpy().data)


def _fingerprint(digests: Iterable[tuple[str, str]]) -> Tensor:
    return torch.tensor(list(bytes.fromhex(digest(dict(digests)))), dtype=torch.uint8)
