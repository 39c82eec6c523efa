"""What ``ltb-test`` and ``ltb-predict`` share."""

from collections.abc import Mapping
from typing import Any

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
from lightning_text_buckets.cli.config.pretrained import take_settings, typed_data_options
from lightning_text_buckets.cli.config.trust import check_targets
from lightning_text_buckets.cli.config.unused_options import unused_options
from lightning_text_buckets.common.arguments import whole_number
from lightning_text_buckets.core.task import SplitName
from lightning_text_buckets.datamodules.base import TextDataModule


def restored_data(config: DictConfig, split: SplitName) -> TextDataModule:
    """A DataModule of one split, which encodes rows as the checkpoint, the export or the Hub model knows them."""
    if config.ckpt_path is None:
        is_open = split == "test" and config.data.get("task", "") is None
        pretrained = take_settings(config, split)
        if is_open and pretrained.may_be_binary:
            config.data.task = "multiclass"
            if not pretrained.has_binary_labels(_data_of_split(config, split, {}), split):
                config.data.task = "regression"
        data = _data_of_split(config, split, {})
        pretrained.check(data, split, typed_data_options(config))
        return data
    checkpoint = saved_config.read_checkpoint(str(config.ckpt_path))
    data = _data_of_split(config, split, checkpoint)
    if type(data).__qualname__ not in checkpoint:
        raise ValueError(f"{config.ckpt_path} was not saved with a {type(data).__qualname__}; choose its data=")
    data.load_state_dict(checkpoint[type(data).__qualname__])
    return data


def trainer_to_evaluate(config: DictConfig, writer: pl.Callback) -> pl.Trainer:
    callbacks = [writer, CheckSharding(), CudnnAttention(flag(config, "cudnn_attention"))]
    return build_trainer(config, callbacks=callbacks, logger=False, enable_checkpointing=False)


def _data_of_split(config: DictConfig, split: SplitName, checkpoint: Mapping[str, Any]) -> TextDataModule:
    replaced = dict.fromkeys(unused_options(config, checkpoint, split)) | NOT_STREAMED
    check_targets(config, {"data": data_node(config, **replaced), "model": model_node(config)})
    pl.seed_everything(whole_number("seed", config.seed, 0), verbose=False)  # for generation that samples
    data = build_data(config, **replaced)
    require_split(data, split)
    return data
