"""Fits a model to a checkpoint whose vocabulary has another size than the one that this run has trained.

A program makes its model before the Trainer reads the checkpoint, whose vocabulary then replaces the new one.
"""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_text_buckets.datamodules import lightning_state
from lightning_text_buckets.tokens import restore_tokenizer

_SIZE_NAMES = ("vocab_size", "num_embeddings", "out_features")


def fit_on_loading(module: Any) -> None:
    """The Trainer shows its checkpoint to nothing but the model before it loads the weights."""
    if not any(getattr(each, "hook", None) is _fit for each in module._load_state_dict_pre_hooks.values()):
        module.register_load_state_dict_pre_hook(_fit)


def _fit(module: Any, weights: Mapping[str, Any], *_: Any) -> None:
    """Give the saved size to each axis, and each setting, that counts the tokens."""
    if (trainer := module._trainer) is None:
        return
    data = lightning_state.loaded_checkpoint(trainer).get(type(trainer.datamodule).__qualname__, {})
    states = (saved["state"] for saved in data.get("tokenizers", ()))
    trained = (state for state in states if state["kind"] == "sentencepiece" or state.get("split") == "words")
    sizes = {tokenizer.vocab_size for tokenizer in map(restore_tokenizer, trained) if tokenizer}
    resized: dict[int, int] = {}
    for name, tensor in module.state_dict(keep_vars=True).items() if sizes else ():
        if torch.is_tensor(saved := weights.get(name)) and saved.ndim == tensor.ndim:
            axes = {made: kept for made, kept in zip(tensor.shape, saved.shape, strict=True) if made != kept}
            if axes and set(axes.values()) <= sizes:
                tensor.data = tensor.new_empty(saved.shape)
                resized |= axes
    for settings in module.hparams, *(each.__dict__ for each in module.modules()):
        for name, value in settings.items():
            if name.endswith(_SIZE_NAMES) and isinstance(value, int) and value in resized:
                settings[name] = resized[value]
