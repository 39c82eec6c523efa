import gzip
import hashlib
import io
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from omegaconf import OmegaConf

from lightning_text_buckets.corpus import CorpusError, CorpusFile
from tests.corpus.reading import PAIRS, TEXT_ONLY, corpus, labelled, read, refusal, rows_of, write
from tests.corpus.serving import COMPRESSORS, CONTENT, ROWS, SHA256, kept


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compression(suffix, stream):
    packed = COMPRESSORS[suffix](CONTENT)
    name = write(f"a.csv.{suffix}", packed)
    assert read(CorpusFile(name, sha256=hashlib.sha256(packed).hexdigest()), stream=stream) == ROWS
    assert "SHA-256" in refusal(CorpusFile(name, sha256=SHA256), stream=stream)
    assert f"{name} cannot be read" in refusal(write(name, packed[:-6]), stream=stream)
    assert f"{name} cannot be read" in refusal(write(name, CONTENT), stream=stream)


def test_an_endless_line_is_refused_before_it_is_unpacked():
    bomb = write("a.txt.gz", gzip.compress(b"a" * (1 << 24)) * 1000)
    assert "max_record_bytes=" in refusal(bomb, TEXT_ONLY)


def test_globs_and_lists_are_shards_in_order():
    for shard in (10, 2, 1):
        write(f"data/part-{shard}.csv", f"text,label\n{shard},a\n")
    write("data/part-3.csv", "")
    assert [text for text, _ in read("data/*.csv")] == ["1", "2", "10"]
    shards = corpus([Path("data/part-2.csv"), CorpusFile("data/part-1*.csv")])
    assert [rows_of(part.blocks()) for part in shards.parts] == [[("2", "a")], [("1", "a")], [("10", "a")]]
    assert shards.name == "data/part-2.csv (and 2 more)"


def test_shards_must_agree_on_their_fields():
    message = refusal([write("a.csv", CONTENT), write("b.csv", "text\nthree\n")], TEXT_ONLY)
    assert "a.csv gives 'label', 'text' and b.csv gives 'text'" in message


def test_a_name_with_brackets_is_a_file_before_it_is_a_glob():
    assert read(write("copy [2]/a.csv", CONTENT)) == ROWS


def test_hydra_containers():
    write("a.csv", CONTENT)
    config = OmegaConf.create(
        {"shards": ["a.csv", "a.csv"], "pair": {"source": "a.csv", "target": ["a.csv"]}, "rows": [["a", "b"]]}
    )
    assert read(config.shards) == ROWS * 2
    assert read(config.pair, PAIRS)[1] == ("one,a", "one,a")
    assert read(config.rows, PAIRS) == [("a", "b")]


@pytest.mark.parametrize(("split", "words"), [("a.csv", "no such file"), ("*.csv", "no file matches"), (".", "folder")])
def test_files_that_are_not_there(split, words):
    assert words in refusal(split)


def test_a_corpus_survives_pickling_and_a_change_of_folder(monkeypatch):
    opened = corpus(write("data/a.csv", CONTENT))
    monkeypatch.chdir("data")
    assert rows_of(pickle.loads(pickle.dumps(opened)).blocks()) == ROWS


def test_the_fingerprint_follows_content_and_options_but_not_the_path():
    name = write("a.csv", CONTENT)
    same = [name, write("elsewhere/b.CSV", CONTENT), CorpusFile(name, encoding="UTF8", sha256=SHA256)]
    assert len({corpus(split).fingerprint() for split in same}) == 1
    options = {"format": "tsv", "encoding": "latin-1", "delimiter": ";", "quoting": False, "header": False}
    different = [
        corpus(name),
        corpus([name, name]),
        corpus(name, header=True),
        corpus(name, labelled("label", "text")),
        corpus({"text": name, "label": name}),
        corpus(write("c.csv", CONTENT.replace(b"two", b"owt"))),
        *(corpus(CorpusFile(name, **{option: value})) for option, value in options.items()),
    ]
    assert len({each.fingerprint() for each in different}) == len(different)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("path", 3),
        ("format", "xml"),
        ("encoding", "hex"),
        ("encoding", None),
        ("delimiter", "\\t"),
        ("delimiter", '"'),
        ("quoting", 3),
        ("header", 0),
        ("sha256", "abc"),
        ("max_record_bytes", 0),
    ],
)
def test_bad_options(option, value):
    with pytest.raises(CorpusError, match=f"`{option}` must be .*, but is {re.escape(repr(value))}"):
        CorpusFile(**{"path": "a.csv", option: value})


def test_a_url_is_downloaded_once(server):
    file = CorpusFile(f"{server.url}/a.csv?download=1", sha256=SHA256.upper())
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, [file] * 4)) == [ROWS] * 4
    assert corpus(file).fingerprint() == corpus(write("a.csv", CONTENT)).fingerprint()
    assert server.downloads == 1


def test_a_damaged_download_is_fetched_again(server):
    file = CorpusFile(f"{server.url}/a.csv", sha256=SHA256)
    read(file)
    kept()[0].write_bytes(CONTENT[:-6])
    assert read(file) == ROWS


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_download_leaves_nothing(server, stream):
    assert SHA256 in refusal(CorpusFile(f"{server.url}/a.csv", sha256="0" * 64), stream=stream)
    missing = refusal(f"{server.url}/b.csv?token=secret", stream=stream)
    assert missing == f"{server.url}/b.csv cannot be read: HTTP status 404"
    server.pause_at, server.hang_up = len(CONTENT) - 6, True
    server.resume.set()
    assert "cannot be read" in refusal(f"{server.url}/a.csv", stream=stream)
    assert kept() == []


def test_a_stream_gives_rows_before_the_file_has_arrived(server):
    server.files["/big.tsv"] = b"text\tlabel\n" + (b'"a ""quoted"" text' + b"." * 80 + b'"\tx\n') * 40_000
    server.pause_at = 3 << 19
    blocks = corpus(f"{server.url}/big.tsv", stream=True).blocks()
    count = len(next(blocks))
    server.resume.set()
    assert count + sum(map(len, blocks)) == 40_000
    assert (server.downloads, kept()) == (1, [])


@pytest.mark.parametrize(("ranges", "version_header"), [(False, "ETag"), (True, None), (True, "ETag")])
def test_parquet_is_streamed_where_the_server_sends_ranges_of_a_known_version(server, ranges, version_header):
    file, texts = io.BytesIO(), [f"{n:0100}" for n in range(20_000)]
    pq.write_table(pa.table({"text": texts}), file, compression="none")
    server.files["/a.parquet"], server.ranges, server.version_header = file.getvalue(), ranges, version_header
    assert read(f"{server.url}/a.parquet", TEXT_ONLY, stream=True) == [(text,) for text in texts]
    assert len(kept()) == (not (ranges and version_header))


def test_a_glob_on_another_file_system(tmp_path):
    system, folder = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    system.pipe({f"{folder}/{shard}.csv": CONTENT for shard in (1, 2)})
    assert read(f"{folder}/*.csv") == read(f"{folder}/*.csv", stream=True) == ROWS * 2
    system.rm(folder, recursive=True)
