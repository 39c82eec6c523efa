"""A file over HTTP arrives whole and in one version, whatever happens to the connection."""

import gzip
import io
import logging
import random
import socket
import time
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_text_buckets.corpus.sources import http_file
from tests.corpus.reading import TEXT_ONLY, read, refusal
from tests.corpus.serving import ROWS, drop, kept, refuse

TEXTS = [(random.Random(n).randbytes(500).hex(),) for n in range(2500)]
TABLE = ("text\n" + "".join(f"{text}\n" for (text,) in TEXTS)).encode()

both_modes = pytest.mark.parametrize("stream", [False, True])
any_server = pytest.mark.parametrize(
    ("ranges", "version_header"), [(True, "ETag"), (True, "Last-Modified"), (True, None), (False, "ETag")]
)


def packed(kind, texts=TEXTS):
    file = io.BytesIO()
    if kind == "parquet":
        pq.write_table(pa.table({"text": [text for (text,) in texts]}), file, compression="none", row_group_size=500)
    else:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("a.csv", "text\n" + "".join(f"{text}\n" for (text,) in texts))
    return file.getvalue()


def url_of(server, kind):
    return f"{'zip://a.csv::' * (kind == 'zip')}{server.url}/a.{kind}"


def ranges_asked(server):
    return [headers["Range"] for _, headers in server.requests]


@both_modes
@any_server
def test_a_dropped_connection_is_taken_up(server, ranges, version_header, stream):
    server.files["/a.csv"], server.ranges, server.version_header = TABLE, ranges, version_header
    server.faults = [drop(100_001), refuse(503), drop(50_000), drop(1_200_000, "reset")]
    assert read(f"{server.url}/a.csv", TEXT_ONLY, stream=stream) == TEXTS
    assert server.downloads == 5
    if ranges and version_header:
        assert ranges_asked(server)[:4] == [None, "bytes=100001-", "bytes=100001-", "bytes=150001-"]


def test_a_silent_connection_is_given_up(server, monkeypatch):
    monkeypatch.setattr(http_file, "_STALL_SECONDS", 0.5)
    server.faults = [drop(12, "stall")]
    assert read(f"{server.url}/a.csv", stream=True) == ROWS


def test_retries_are_counted_afresh_after_progress(server):
    server.ranges, server.version_header, server.faults = True, "ETag", [drop(1)] * 20
    assert read(f"{server.url}/a.csv", stream=True) == ROWS


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_a_compressed_body_is_taken_up(server, name):
    server.files[f"/{name}"], server.extra_headers = gzip.compress(TABLE, 1), {"Content-Encoding": "gzip"}
    server.ranges, server.version_header, server.faults = True, "ETag", [drop(5), drop(300_000)]
    assert read(f"{server.url}/{name}", TEXT_ONLY, stream=True) == TEXTS


@both_modes
@any_server
@pytest.mark.parametrize("new", [TABLE.replace(b"a", b"b"), TABLE + b"more\n", TABLE[:100]], ids=len)
def test_a_file_that_changes_between_connections_is_an_error(server, new, ranges, version_header, stream):
    server.files["/a.csv"], server.ranges, server.version_header = TABLE, ranges, version_header
    server.faults = [drop(100_001, then=lambda: server.files.update({"/a.csv": new}))]
    assert "a.csv has changed" in refusal(f"{server.url}/a.csv", TEXT_ONLY, stream=stream)
    assert kept() == []


@pytest.mark.parametrize("kind", ["parquet", "zip"])
def test_ranges_are_retried(server, kind):
    server.files[f"/a.{kind}"], server.ranges, server.version_header = packed(kind), True, "ETag"
    server.faults = [refuse(503), None, drop(3), refuse(429), drop(0, "reset"), None, refuse(502), drop(1000)]
    assert read(url_of(server, kind), TEXT_ONLY, stream=True) == TEXTS
    assert (server.faults, kept()) == ([], [])


@pytest.mark.parametrize("kind", ["parquet", "zip"])
@pytest.mark.parametrize("requests_before", [0, 1, 2])
def test_a_file_that_changes_between_ranges_is_an_error(server, kind, requests_before):
    server.files[f"/a.{kind}"], server.ranges, server.version_header = packed(kind), True, "ETag"
    new = {f"/a.{kind}": packed(kind, TEXTS[::-1])}
    server.faults = [*[None] * requests_before, drop(0, then=lambda: server.files.update(new))]
    assert f"a.{kind} has changed" in refusal(url_of(server, kind), TEXT_ONLY, stream=True)


@both_modes
def test_only_a_passing_refusal_is_retried_and_not_for_ever(server, stream):
    server.faults = [refuse(403), *[refuse(503)] * 9]
    assert refusal(f"{server.url}/a.csv", stream=stream).endswith("HTTP status 403")
    assert refusal(f"{server.url}/a.csv", stream=stream).endswith("HTTP status 503, after 8 retries")
    assert server.downloads == 10


def test_retry_after_is_obeyed(server, monkeypatch):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    server.faults = [refuse(503, {"Retry-After": "7"})]
    assert (read(f"{server.url}/a.csv", stream=True), waits) == (ROWS, [7])


def test_a_server_that_is_not_there_fails_soon_and_logs_no_secret(server, monkeypatch, caplog):
    monkeypatch.setattr(http_file, "RETRY", http_file.RETRY.new(backoff_factor=0.5))
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    with socket.socket() as closed, caplog.at_level(logging.INFO):
        closed.bind(("127.0.0.1", 0))
        moved = f"http://127.0.0.1:{closed.getsockname()[1]}/a.csv?signature=hunter2"
        server.faults = [refuse(302, {"Location": moved})] * 9
        message = refusal(f"{server.url}/a.csv")
    assert "refused" in message
    assert "hunter" not in message + caplog.text
    assert sum(waits) == 3


def test_a_login_and_the_headers_of_fsspecs_config_are_sent(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Key": "open"}})
    assert read(server.url.replace("//", "//me:p%40ss@") + "/a.csv") == ROWS
    ((_, headers),) = server.requests
    assert (headers["Authorization"], headers["X-Key"]) == ("Basic bWU6cEBzcw==", "open")
