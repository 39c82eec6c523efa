"""The job of ``ltb-report``."""

from omegaconf import DictConfig
from rich.console import Console

from lightning_text_buckets.cli.commands.inputs import checked_output
from lightning_text_buckets.cli.config.build import (
    NOT_STREAMED,
    build_data,
    data_node,
    prepare,
    require_split,
)
from lightning_text_buckets.cli.config.trust import check_targets
from lightning_text_buckets.common.atomic import atomic_write


def run(config: DictConfig) -> None:
    check_targets(config, {"data": data_node(config, **NOT_STREAMED)})
    data = build_data(config, **NOT_STREAMED)
    require_split(data, "train")
    output = checked_output(config, data)
    prepare(data, "fit")
    found = data.report(config.world_size)
    Console().print(found)
    with atomic_write(output) as file:
        found.plot(file)
    print(f"The plot is in {output}")
