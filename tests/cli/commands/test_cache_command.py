import os
import re
import time
from pathlib import Path

import numpy as np
import pytest

from lightning_text_buckets import ClassificationDataModule
from lightning_text_buckets.common import locks
from lightning_text_buckets.corpus import open_corpus
from lightning_text_buckets.store.cache import Cache
from lightning_text_buckets.store.inventory import list_entries, prune
from tests.cli.running import ltb
from tests.corpus.reading import LABELLED, rows_of, write
from tests.corpus.serving import ROWS, server  # noqa: F401
from tests.tokens.helpers import python


def entry(corpus, days_ago=0):
    """An entry of 100 kB."""

    def build(writer):
        writer.append("ids", np.zeros(100_000, np.uint8))

    opened = Cache().entry(corpus, build, description="train: tokens", corpus=corpus)
    os.utime(opened.path, (time.time() - days_ago * 86_400,) * 2)
    return opened


def left():
    return [listed.corpus for listed in list_entries(Cache())]


def downloaded(url):
    return open_corpus(url, LABELLED, download_dir=Cache().directory / "downloads")


def table(capsys):
    return [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]


def test_a_datamodules_entries_name_its_corpus_without_secrets(server):  # noqa: F811
    ClassificationDataModule(f"{server.url}/a.csv?token=hunter2").train_dataloader()
    listed = {(each.content, each.corpus) for each in list_entries(Cache())}
    contents = "download", "train: labels", "train: vocabulary", "train: tokens"
    assert listed == {(content, f"{server.url}/a.csv") for content in contents}


def test_the_listing(server, capsys):  # noqa: F811
    entry("old.csv", days_ago=40)
    held = entry("[bold]\x1b[2J\n.csv", days_ago=35)
    old_files = [Cache().directory / f"tokens-v1/{'a' * 32}/0.bin", Cache().directory / f"downloads/v1/{'b' * 32}"]
    for days_ago, file in enumerate(old_files, 1):
        write(file, "12345")
        for path in file, file.parent:
            os.utime(path, (time.time() - days_ago * 86_400,) * 2)
    rows_of(downloaded(f"{server.url}/a.csv?token=hunter2").blocks())

    ltb("cache", "older_than=30d")
    header, *rows, plan, total = table(capsys)
    assert header == ["Last use", "Size", "State", "Content", "Corpus"]
    assert rows[0][0] == time.strftime("%Y-%m-%d %H:%M", time.localtime(list_entries(Cache())[0].last_use))
    assert [[re.sub(r"100\.\d", "100", cell) for cell in row[1:]] for row in rows] == [
        ["100 kB", "to remove", "train: tokens", "old.csv"],
        ["100 kB", "in use", "train: tokens", r"'[bold]\x1b[2J\n.csv'"],
        ["5 bytes", "download", "(not recorded)"],
        ["5 bytes", "entry of version 1", "(not recorded)"],
        ["23 bytes", "download", f"{server.url}/a.csv"],
    ]
    assert plan[0].startswith("prune=true would remove 1 entry")
    assert total[0].startswith(f"{Cache().directory} holds 5 entries")
    assert len(left()) == 5
    assert list(Path().iterdir()) == [Path("ltb-cache")]  # no run folder

    del held
    others = [write(Cache().directory / name, "mine") for name in ("notes", "tokens-v2/notes", f"tokens-vx/{'c' * 32}")]
    (abandoned := locks.partial_of(Cache().directory / f"tokens-v2/{'d' * 32}")).mkdir()
    ltb("cache", "prune=true", "max_size=0")
    assert {path for path in Cache().directory.rglob("*") if path.is_file() and path.suffix != ".lock"} == set(others)
    assert not abandoned.exists()


@pytest.mark.parametrize(
    ("limits", "kept"),
    [
        (["older_than=1w"], "cd"),
        (["older_than=36h"], "d"),
        (["max_size=0.35MB"], "bcd"),
        (["max_size=150KiB", "older_than=15d"], "d"),
        (["max_size=1GB", "older_than=15d"], "bcd"),
    ],
)
def test_pruning_takes_the_least_recently_used(limits, kept, monkeypatch):
    for corpus, days_ago in {"c": 2, "a": 20, "d": 1, "b": 10}.items():
        entry(corpus, days_ago)
    with monkeypatch.context() as changed:
        folder = Cache().directory
        changed.setenv("LTB_CACHE_DIR", "elsewhere")
        ltb("cache", "prune=true", f"cache_dir={folder}", *limits)
    assert left() == list(kept)


def test_opening_is_a_use(server):  # noqa: F811
    url = f"{server.url}/a.csv"
    entry("a", days_ago=9), entry("b", days_ago=9), rows_of(downloaded(url).blocks())
    os.utime(list_entries(Cache())[-1].path, (0, 0))
    Cache().entry("b", None, description=""), rows_of(downloaded(url).blocks())
    assert [removed.corpus for removed in prune(Cache(), older_than=60)] == ["a"]


def test_what_another_process_has_mapped_is_spared_and_torch_is_not_imported():
    view = entry("mapped").arrays["ids"][10:20]
    entry("closed")
    code = """
import sys
from lightning_text_buckets.cli.cache import main
sys.argv = ["ltb-cache", "prune=true", "max_size=0"]
main()
print("torch" in sys.modules)
"""
    assert python(code).split()[-1] == "False"
    assert left() == ["mapped"]
    del view
    assert [removed.corpus for removed in prune(Cache(), max_size=0)] == ["mapped"]


def test_a_download_is_spared_while_it_is_read_and_else_fetched_again(server):  # noqa: F811
    corpus = downloaded(f"{server.url}/a.csv")
    chunks = corpus.parts[0].stored_files[0].chunks()
    next(chunks)
    assert prune(Cache(), max_size=0) == []
    chunks.close()
    assert len(prune(Cache(), max_size=0)) == 1
    assert (rows_of(corpus.blocks()), server.downloads) == (ROWS, 2)


def test_a_damaged_entry_is_listed_and_pruned():
    (entry("a").path / "manifest.json").write_text("[")
    assert [removed.content for removed in prune(Cache(), max_size=0)] == ["damaged entry"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["prune=true"], "needs older_than= or max_size="),
        (["prune=true", "older_than=30"], "older_than must be a number and one of the units s, m, h, d, w, got 30"),
        (["prune=true", "max_size=-1GB"], "max_size must be"),
        (["prune=no", "max_size=0"], "prune must be true or false"),
        (["prune=true", "max_size=0", "cache_dir=missing"], "missing is not a folder"),
        (["prune=true", "max_size=0", "older=1d"], "older"),
    ],
)
def test_a_mistake_removes_nothing(arguments, words):
    entry("a")
    with pytest.raises(SystemExit, match=f"(?s)ltb-cache: error: .*{words}"):
        ltb("cache", *arguments)
    assert left() == ["a"]
