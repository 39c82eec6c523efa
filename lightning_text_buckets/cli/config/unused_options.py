"""The options of ``data`` that testing and prediction do not build."""

from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import DictConfig

from lightning_text_buckets.cli.config.build import resolved
from lightning_text_buckets.cli.config.overrides import leaves, typed_values, was_typed
from lightning_text_buckets.cli.config.saved_config import saved_run
from lightning_text_buckets.cli.tokenizer import pretrained


def unused_options(config: DictConfig, checkpoint: Mapping[str, Any], split: str) -> Iterator[str]:
    """The options that only training uses, and those that would build what the checkpoint already holds."""
    yield from ("train", "val", "val_fraction", "fold", "train_fraction")
    yield from ("predict",) if split == "test" else ("test", "class_weights")
    if not has_our_target(config.data):
        return  # a subclass may have uses of its own for the rest
    if split == "test" and has_our_target(config.model) and config.data.get("transform") is None:
        yield "extras"  # which only the user's code could read
    if config.data.get("eval_batching") is not None:
        yield "batching"
    if saved_run(config) is None or "data" in typed_values():
        return  # what the user chose is built, so that it is refused if it differs from the checkpoint's
    if not was_typed("data.classes") and _builds(config.data.get("classes")):
        yield "classes"
    is_typed = was_typed("tokenizer") or was_typed("data.tokenizer")
    state = checkpoint.get(config.data._target_.rpartition(".")[2], {})
    if not is_typed and _builds(config.data.get("tokenizer")) and _holds_tokenizers(state):
        yield "tokenizer"


def has_our_target(node: DictConfig) -> bool:
    return str(node.get("_target_")).startswith("lightning_text_buckets.")


def _builds(node: Any) -> bool:
    """Whether a config stands for more than names and other plain values."""
    targets = (str(value) for key, value in leaves(resolved(node)) if key.endswith("_target_"))
    return any(not target.endswith(f".{pretrained.__name__}") for target in targets)


def _holds_tokenizers(state: Mapping[str, Any]) -> bool:
    """A tokenizer that is a function is saved without its code."""
    return not any("code" in tokenizer["state"] for tokenizer in state.get("tokenizers", ()))
