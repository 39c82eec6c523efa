"""What the user typed on the command line."""

from collections.abc import Iterator
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf


def as_typed(kind: str) -> list[str]:
    """The job's ``"task"`` or ``"hydra"`` overrides, with their interpolations unresolved."""
    overrides: Any = OmegaConf.to_container(getattr(HydraConfig.get().overrides, kind))
    return overrides


def typed_values() -> dict[str, Any]:
    """Each value that an override sets, by its dotted key. The key of a group has the option that was chosen."""
    overrides = OverridesParser.create().parse_overrides(as_typed("task"))
    return dict(leaf for each in overrides for leaf in leaves(each.value(), each.get_key_element()))


def was_typed(key: str) -> bool:
    """Whether an override sets this key, or one below it."""
    return any(f"{typed.lstrip('+')}.".startswith(f"{key}.") for typed in typed_values())


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The values in nested dicts and lists, each with its dotted key."""
    if isinstance(value, dict | list) and value:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value
