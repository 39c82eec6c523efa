"""What ``ltb-test`` and ``ltb-predict`` share."""

import pytorch_lightning as pl
from omegaconf import DictConfig

from lightning_text_buckets.cli.cluster.sharded import CheckSharding
from lightning_text_buckets.cli.commands.kernels import CudnnAttention
from lightning_text_buckets.cli.config import saved_config
from lightning_text_buckets.cli.config.build import (
    NOT_STREAMED,
    build_data,
    build_trainer,
    data_node,
    flag,
    model_node,
    require_split,
)
from lightning_text_buckets.cli.config.overrides import was_typed
from lightning_text_buckets.cli.config.trust import check_targets
from lightning_text_buckets.cli.config.unused_options import unused_options
from lightning_text_buckets.common.arguments import whole_number
from lightning_text_buckets.datamodules.base import TextDataModule


def restored_data(config: DictConfig, split: str) -> TextDataModule:
    """A DataModule of one split, with the tokenizers and the classes of the checkpoint."""
    if config.ckpt_path is None:
        raise ValueError("ckpt_path is not set: give it the last.ckpt of a run of ltb-train")
    checkpoint = saved_config.read_checkpoint(str(config.ckpt_path))
    replaced = dict.fromkeys(unused_options(config, checkpoint, split)) | NOT_STREAMED
    check_targets(config, {"data": data_node(config, **replaced), "model": model_node(config)})
    pl.seed_everything(whole_number("seed", config.seed, 0), verbose=False)  # for generation that samples
    # The configs spell out these defaults, and a DataModule takes the checkpoint's only for what it is not given.
    data = build_data(config, [name for name in ("max_length", "task") if not was_typed(f"data.{name}")], **replaced)
    require_split(data, split)
    if type(data).__qualname__ not in checkpoint:
        raise ValueError(f"{config.ckpt_path} was not saved with a {type(data).__qualname__}; choose its data=")
    data.load_state_dict(checkpoint[type(data).__qualname__])
    return data


def trainer_to_evaluate(config: DictConfig, writer: pl.Callback) -> pl.Trainer:
    callbacks = [writer, CheckSharding(), CudnnAttention(flag(config, "cudnn_attention"))]
    return build_trainer(config, callbacks=callbacks, logger=False, enable_checkpointing=False)
