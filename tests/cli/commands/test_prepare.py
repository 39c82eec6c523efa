"""``ltb-prepare`` leaves the job nothing to tokenize, on either engine."""

import os
import re
from importlib.resources import files
from pathlib import Path

import dask
import psutil
import pytest
import yaml

from lightning_text_buckets.cli.cluster.engines import dask_engine, stand_ins
from lightning_text_buckets.store.cache import Cache
from lightning_text_buckets.store.inventory import list_entries
from tests.cli.running import QUICK, ltb
from tests.prepare.test_units import batches_of, encoded, shards, write_shards

DATA = ["data=classification", "data.train='*.jsonl'", "data.val_fraction=0.2", "batching.max_tokens=128"]


def entries():
    return {each.path for each in list_entries(Cache())}


def test_the_job_finds_all_that_it_needs_and_the_listing_joins_the_units(capsys):
    write_shards(4, rows=20)
    ltb("prepare", *DATA, "engine.workers=2")
    printed = capsys.readouterr()
    assert "train: tokens: 100%" in printed.err
    assert f"ready in {Cache().directory}" in printed.out
    assert not Path("runs").exists()
    prepared = entries()
    ltb("train", *DATA, *QUICK, "hydra.run.dir=run", "trainer.max_epochs=1")
    ltb("prepare", "ckpt_path=run/last.ckpt")
    assert entries() == prepared
    ltb("cache")
    assert re.search(r"train: tokens \([45] entries\)", capsys.readouterr().out)  # the joined one may be in use


def test_the_groups_have_the_defaults_of_ltb_train():
    def groups(command):
        defaults = yaml.safe_load((files("lightning_text_buckets.conf") / f"{command}.yaml").read_bytes())["defaults"]
        return [each for each in defaults if isinstance(each, dict) and "engine" not in each]

    assert groups("prepare") == groups("train")[-len(groups("prepare")) :]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["engine.workers=2"], r"2\.jsonl, line 1: .*JSON"),
        (["engine.workers=0"], "engine.workers must be"),
        (["engine=dask", "engine.workers=2", "engine.address=tcp://127.0.0.1:1"], "does not go with engine.address"),
    ],
)
def test_a_mistake_is_a_short_error(arguments, words):
    write_shards(4)
    Path("2.jsonl").write_text('{"text": \n{"text": "a"}\n')
    with pytest.raises(SystemExit, match=words):
        ltb("prepare", *DATA, *arguments)


def test_processes_stand_in_for_ranks_that_are_yet_to_start():
    write_shards(8)
    data = shards(0.15)
    with stand_ins(data.fill_cache, 1):
        data.setup()
    processes, paths = zip(*encoded(), strict=True)
    assert (len(set(processes)), len(set(paths)), len(paths)) == (2, 8, 8)


def test_a_dask_cluster_on_loopback_survives_a_killed_worker():
    write_shards(12)
    Path("stop").write_text("6.jsonl")
    before = set(psutil.Process().net_connections())
    forking = dask.config.set({"distributed.worker.multiprocessing-method": "fork"})  # which spares three imports
    with forking, dask_engine(workers=2) as executor:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = {each for process in family for each in process.net_connections()} - before
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
        shards().fill_cache(executor)
    processes, paths = zip(*encoded(), strict=True)
    assert not Path("stop").exists()
    assert str(os.getpid()) not in processes
    assert len(set(paths)) == len(paths) == 12
    assert batches_of(shards()) == batches_of(shards(cache_dir="local"))
    assert len(encoded()) == 12
