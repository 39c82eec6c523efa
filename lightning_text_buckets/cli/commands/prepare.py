"""The job of ``ltb-prepare``."""

from omegaconf import DictConfig

from lightning_text_buckets.cli.config import saved_config
from lightning_text_buckets.cli.config.build import build_data, build_node, data_node
from lightning_text_buckets.cli.config.trust import check_targets
from lightning_text_buckets.store.cache import Cache


def run(config: DictConfig) -> None:
    check_targets(config, {"data": data_node(config), "engine": config.engine})
    data = build_data(config)
    if not any(map(data.has_split, saved_config.SPLITS)):  # type: ignore[arg-type]
        raise ValueError("There is no split to prepare: give one a file, as in data.train=train.csv")
    if config.ckpt_path and (state := saved_config.read_checkpoint(str(config.ckpt_path)).get(type(data).__qualname__)):
        data.load_state_dict(state)
    with build_node(config.engine, "engine") as executor:
        data.fill_cache(executor)
    data.setup()  # which refuses what the job would, and caches what a policy derives from the tokens
    if config.data.get("streaming"):
        print("train is streamed, so it is not cached.")
    print(f"The splits are ready in {Cache(config.data.get('cache_dir')).directory}")
