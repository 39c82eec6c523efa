"""The files that a command's settings name."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lightning_text_buckets.callbacks.overwriting import refuse_overwriting
from lightning_text_buckets.cli.config import saved_config
from lightning_text_buckets.cli.config.overrides import leaves
from lightning_text_buckets.datamodules.base import TextDataModule

_KEYS = ("ckpt_path", "model.name", "data.tokenizer", *(f"data.{split}" for split in saved_config.SPLITS))


def checked_output(config: DictConfig, data: TextDataModule) -> Path:
    """``config.output``, unless it is an input of this command or of the run that saved its checkpoint."""
    output, names = Path(str(config.output)).expanduser(), list(_names_in(config))
    if saved := saved_config.saved_run(config):
        for name in _names_in(OmegaConf.create(saved.settings)):
            names += [name, saved_config.under(saved.folder, name)]
    refuse_overwriting(output, data, names)
    return output


def _names_in(config: DictConfig) -> Iterator[str]:
    for key in _KEYS:
        with suppress(OmegaConfBaseException):  # a split that is not needed may refer to a variable that is not set
            value: Any = OmegaConf.select(config, key)
            value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            yield from (name for _, name in leaves(value) if isinstance(name, str))
