"""Datasets on a mock of the Hugging Face Hub."""

import io
import itertools
import time
import traceback

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem, constants, hf_hub_url

from lightning_text_buckets import ClassificationDataModule
from lightning_text_buckets.corpus import CorpusError
from tests.corpus.hub import COMMIT, TOKEN, mock_hub
from tests.corpus.reading import read, refusal
from tests.corpus.serving import CONTENT, ROWS, drop, kept, refuse

both_modes = pytest.mark.parametrize("stream", [False, True])


def parquet(*texts):
    file = io.BytesIO()
    pq.write_table(pa.table({"text": texts, "label": ["a"] * len(texts)}), file)
    return file.getvalue()


@pytest.fixture
def hub(server, monkeypatch, tmp_path):
    shards = {f"data/train-{n}.parquet": parquet(f"row {n}") for n in (1, 2, 10)}
    files = {"a.csv": CONTENT, "raw data/é.csv": CONTENT, "data/test-1.parquet": parquet("other"), **shards}
    revisions = {"main": files, "v1": {"a.csv": b"text,label\nold,a\n"}, "refs/convert/parquet": shards}
    with mock_hub({f"acme/{name}": revisions for name in ("open", "private", "gated")}) as hub:
        # These two are made of HF_ENDPOINT on import. tests/smoke.py sets the variable itself.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        assert hf_hub_url("acme/open", "a.csv").startswith(hub.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield hub


@both_modes
@pytest.mark.parametrize(
    ("path", "texts"),
    [
        ("/a.csv", ["one", "two"]),
        ("/raw data/é.csv", ["one", "two"]),
        ("/data/train-*.parquet", ["row 1", "row 2", "row 10"]),
        ("/**/test-?.parquet", ["other"]),
        ("@v1/a.csv", ["old"]),
        ("@v1/*.csv", ["old"]),
        ("@refs/convert/parquet/data/*.parquet", ["row 1", "row 2", "row 10"]),
    ],
)
def test_files_globs_and_revisions(hub, path, texts, stream):
    assert [text for text, _ in read(f"hf://datasets/acme/open{path}", stream=stream)] == texts
    assert bool(kept()) != stream


@both_modes
@pytest.mark.parametrize("path", ["private/a.csv", "private/*.csv", "gated/a.csv"])
def test_the_token_opens_a_dataset_and_goes_to_the_hub_alone(hub, monkeypatch, path, stream):
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}x")
    with pytest.raises(CorpusError, match="set HF_TOKEN") as raised:
        read(f"hf://datasets/acme/{path}", stream=stream)
    assert TOKEN not in "".join(traceback.format_exception(raised.value))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert read(f"hf://datasets/acme/{path}", stream=stream) == ROWS
    assert [headers["Authorization"] for _, headers in hub.storage.requests] == [None]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("open", "is a folder. Name its files with a glob"),
        ("open/data/", "'hf://datasets/acme/open/data/*.parquet'"),
        ("open/b.csv", "no such file"),
        ("open/*.tsv", "no file matches"),
        ("open@v2/a.csv", "Check its name and revision"),
        ("opne/a.csv", "Check its name and revision"),
    ],
)
def test_what_is_not_there(hub, path, words):
    assert words in refusal(f"hf://datasets/acme/{path}")


def test_a_stream_reconnects_and_notices_a_commit(hub):
    url, files = "hf://datasets/acme/open/a.csv", hub.repositories["acme/open"]["main"]
    hub.storage.faults = [drop(12), refuse(503)]
    assert read(url, stream=True) == ROWS
    hub.storage.faults = [drop(12, then=lambda: files.update({"a.csv": CONTENT.replace(b"two", b"owt")}))]
    assert f"{url} has changed" in refusal(url, stream=True)


@pytest.mark.parametrize("path", ["a.csv", "*.csv"])
def test_the_rate_limit_is_waited_out_at_any_request(hub, monkeypatch, path):
    def sleep(seconds):
        waits.append(seconds)
        hub.limited &= seconds < 200

    monkeypatch.setattr(time, "sleep", sleep)
    for request in itertools.count(1):
        HfFileSystem.clear_instance_cache()
        waits, hub.served, hub.limit = [], 0, request
        assert read(f"hf://datasets/acme/open/{path}", stream=True) == ROWS
        if hub.served < request:
            break
        assert waits == [201]
    assert request > 3


def test_a_glob_needs_no_hub_once_its_files_are_cached(hub, caplog):
    rows = read(shards := "hf://datasets/acme/open/data/train-*.parquet")
    hub.repositories.clear()
    assert (read(shards), len(rows)) == (rows, 3)
    assert "last list of files" in caplog.text


def test_a_branch_is_revalidated_and_a_commit_is_not(hub, caplog):
    url, revisions = "hf://datasets/acme/open/a.csv", hub.repositories["acme/open"]
    revisions[COMMIT] = dict(revisions["main"])
    pinned = url.replace("open/", f"open@{COMMIT}/")
    assert [ClassificationDataModule(each).classes for each in (url, url, pinned)] == [["a", "b"]] * 3
    assert hub.storage.downloads == 2
    revisions["main"]["a.csv"] = CONTENT.replace(b",b\n", b",c\n")
    assert ClassificationDataModule(url).classes == ["a", "c"]
    hub.repositories.clear()
    assert (ClassificationDataModule(pinned).classes, caplog.text) == (["a", "b"], "")
    assert ClassificationDataModule(url).classes == ["a", "c"]
    assert "the cached copy is used" in caplog.text
