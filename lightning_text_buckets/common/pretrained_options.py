"""Tells which options of transformers' ``from_pretrained`` a checkpoint may hold. This imports no torch."""

from typing import Any

# Any other text or mapping could be a secret, a place to write, a server or a kernel from the Hub.
_HARMLESS = ("revision", "subfolder", "variant", "device_map", "quantization_config", "rope_parameters", "rope_scaling")
_UNSAFE_SWITCHES = ("trust_remote_code", "weights_only", "use_kernels", "allow_all_kernels", "token")


def is_harmless_option(name: Any, value: Any) -> bool:
    """Whether an option says only which weights to load and how they compute. Numbers set the model's config."""
    return value is None or name in _HARMLESS or (isinstance(value, int | float) and name not in _UNSAFE_SWITCHES)
