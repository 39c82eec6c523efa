"""Files in archives, named by fsspec's chained URLs."""

import gzip
import io
import pickle
import tarfile
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from lightning_text_buckets import ClassificationDataModule
from lightning_text_buckets.corpus import CorpusError, CorpusFile
from tests.corpus.reading import corpus, read, refusal, rows_of, write
from tests.corpus.serving import CONTENT, ROWS, SHA256, kept

EDITED = CONTENT.replace(b"two", b"owt")
SHARDS = {f"data/part-{n}.csv": f"text,label\n{n},a\n".encode() for n in (10, 2, 1)}
both_modes = pytest.mark.parametrize("stream", [False, True])


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def tarred(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


ARCHIVES = {
    "zip://{}::{}data.zip": zipped,
    "zip://{}::simplecache::{}data.zip": zipped,
    "tar://{}::{}data.tar": tarred,
    "tar://{}::{}data.tar.gz": lambda files: gzip.compress(tarred(files)),
    "tar://{}::{}data.tgz": lambda files: gzip.compress(tarred(files)),
    "zip://{}::tar://inner.zip::{}data.tar": lambda files: tarred({"inner.zip": zipped(files)}),
}


@both_modes
@pytest.mark.parametrize("place", ["folder", "server", "server with ranges"])
@pytest.mark.parametrize("chain", ARCHIVES)
def test_members_and_globs(server, chain, place, stream):
    table = pd.DataFrame(ROWS, columns=["text", "label"])
    files = {"a.csv": CONTENT, "a [2].csv.gz": gzip.compress(CONTENT), "a.parquet": table.to_parquet()}
    name = chain.rpartition("}")[2]
    packed = ARCHIVES[chain](files | SHARDS | {"__MACOSX/data/._part-1.csv": b"\0"})
    write(name, packed)
    server.files[f"/{name}"], server.ranges, server.version_header = packed, "ranges" in place, "ETag"
    folder = "" if place == "folder" else f"{server.url}/"
    for member in files:
        assert read(chain.format(member, folder), stream=stream) == ROWS
    assert [text for text, _ in read(chain.format("**/*part-*.csv", folder), stream=stream)] == ["1", "2", "10"]
    by_ranges = stream and server.ranges and "tar" not in chain
    assert len(kept()) == (place != "folder" and not by_ranges)


def test_a_remote_archive_is_downloaded_once(server):
    server.files["/data.zip"], server.version_header = zipped(SHARDS), "ETag"
    url = f"zip://data/*.csv::{server.url}/data.zip?download=1"
    rows = read(url)
    assert (read(url), server.downloads) == (rows, 1)
    assert corpus(url).name == f"zip://data/part-1.csv::{server.url}/data.zip (and 2 more)"
    message = refusal(f"zip://a.csv::{server.url}/data.zip?download=1")
    assert "no file 'a.csv'. It holds 'data/part-1.csv'" in message
    assert str(kept()[0].absolute()) in message


def test_a_glob_of_archives():
    for number in 10, 2:
        write(f"in/{number}.zip", zipped({"a.csv": f"text,label\n{number},a\n"}))
    assert read("zip://*.csv::in/*.zip") == [("2", "a"), ("10", "a")]
    assert "no file matches" in refusal("zip://*.tsv::in/*.zip")
    assert "data.zip: no such file" in refusal("zip://a.csv::data.zip")


def test_a_member_is_the_file_that_it_was(monkeypatch):
    write("in/data.zip", zipped({"a.csv": CONTENT}))
    opened = corpus("zip://a.csv::in/data.zip")
    monkeypatch.chdir("in")
    assert rows_of(pickle.loads(pickle.dumps(opened)).blocks()) == ROWS
    assert opened.fingerprint() == corpus(write("a.csv", CONTENT)).fingerprint()
    assert read(f"zip://a.csv::file://{Path('data.zip').absolute()}") == ROWS


@both_modes
def test_sha256_is_that_of_the_member(stream):
    write("data.zip", zipped({"a.csv": CONTENT, "b.csv": EDITED}))
    assert read(CorpusFile("zip://a.csv::data.zip", sha256=SHA256), stream=stream) == ROWS
    assert "SHA-256" in refusal(CorpusFile("zip://b.csv::data.zip", sha256=SHA256), stream=stream)


@pytest.mark.parametrize("url", ["zip://a.csv::data.zip", "dir://a.csv::file://data", "simplecache::data/a.csv"])
def test_a_local_file_that_is_edited_is_read_anew(url):
    for content, word in (CONTENT, "two"), (EDITED, "owt"):
        write("data.zip", zipped({"a.csv": content}))
        write("data/a.csv", content)
        assert read(CorpusFile(url, format="csv"))[1] == (word, "b")


def test_an_archive_that_changes_between_two_passes_is_refused():
    write("data.zip", zipped({"a.csv": CONTENT}))
    data = ClassificationDataModule("zip://a.csv::data.zip")
    assert data.classes == ["a", "b"]
    write("data.zip", zipped({"a.csv": EDITED}))
    with pytest.raises(CorpusError, match="has changed while it was in use"):
        data.train_dataloader()


@both_modes
@pytest.mark.parametrize(
    ("url", "damaged"),
    [
        ("zip://a.csv::a.zip", zipped({"a.csv": CONTENT}, zipfile.ZIP_STORED).replace(b"two", b"owt")),
        ("zip://a.csv::a.zip", CONTENT),
        ("tar://a.csv::a.tgz", gzip.compress(tarred({"a.csv": CONTENT}), 0).replace(b"two", b"owt")),
        ("tar://**/*.csv::a.tar", tarred(SHARDS).replace(b"part-2", b"part-3")),
        ("tar://**/*.csv::a.tar", tarred(SHARDS)[:1024]),
    ],
    ids=["zip content", "no zip", "tgz content", "tar header", "tar cut short"],
)
def test_a_damaged_archive_is_refused(url, damaged, stream):
    write(url.rpartition("::")[2], damaged)
    assert f"{url} cannot be" in refusal(url, stream=stream)
