"""A URL that is not pinned gives what its server has now."""

import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest

from lightning_text_buckets import ClassificationDataModule
from lightning_text_buckets.corpus import CorpusFile
from lightning_text_buckets.corpus.sources.urls import is_redacted, redact_urls, redacted
from tests.corpus.reading import read, refusal, write
from tests.corpus.serving import CONTENT, ROWS, SHA256, Handler, Server, kept, refuse

NEW, NEW_ROWS = CONTENT.replace(b"two", b"owt"), [("one", "a"), ("owt", "b")]


@pytest.mark.parametrize(("header", "downloads"), [("ETag", 2), ("Last-Modified", 2), (None, 4)])
def test_a_file_is_downloaded_again_once_it_has_changed(server, header, downloads):
    url, server.version_header = f"{server.url}/a.csv", header
    assert read(url) == read(url) == ROWS
    server.files["/a.csv"] = NEW
    assert read(url) == read(url) == NEW_ROWS
    assert server.downloads == downloads
    assert sorted(copy.read_bytes() for copy in kept()) == [NEW, CONTENT]  # a run may yet resume from the first


def test_a_pinned_file_needs_no_server(server, caplog):
    file = CorpusFile(f"{server.url}/a.csv", sha256=SHA256)
    read(file)
    server.files.clear()
    assert (read(file), caplog.text) == (ROWS, "")


@pytest.mark.parametrize("age", [0, 3600])
def test_a_file_that_keeps_its_date_or_gets_an_earlier_one_is_noticed(server, age):
    write("served/a.csv", CONTENT)
    first = Path("served/a.csv").stat().st_mtime + (-age or 60)
    os.utime("served/a.csv", (first, first))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="served")) as files:
        threading.Thread(target=files.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{files.server_port}/a.csv"
        assert read(url) == ROWS
        os.utime(write("served/a.csv", NEW), (first - age, first - age))
        assert read(url) == NEW_ROWS
        files.shutdown()


def test_a_server_that_is_down_leaves_the_copy_and_a_line_in_the_log(server, caplog):
    with Server() as other:
        url = f"{other.url}/a.csv?token=hunter2"
        read(url)
    assert read(url) == ROWS
    assert f"{other.url}/a.csv cannot be reached" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_server_that_hangs_up_is_asked_once_for_all_its_shards(server, monkeypatch):
    server.files = {f"/{number}.csv": CONTENT for number in range(3)}
    shards = [server.url + name for name in server.files]
    classes, asked = ClassificationDataModule(shards).classes, []
    monkeypatch.setattr(Handler, "do_HEAD", lambda handler: asked.append(handler.path))
    assert (ClassificationDataModule(shards).classes, asked) == (classes, ["/0.csv"])


def test_a_server_that_refuses_head_is_asked_with_a_condition(server, monkeypatch, caplog):
    monkeypatch.setattr(Handler, "do_HEAD", refuse(403))
    url, server.version_header, server.faults = f"{server.url}/a.csv", "ETag", [None, refuse(304), refuse(503)]
    assert read(url) == read(url) == ROWS
    assert (server.requests[1][1]["If-None-Match"], caplog.text) == (f'"{SHA256}"', "")
    assert read(url) == ROWS
    assert "HTTP status 503" in caplog.text


def test_a_file_that_was_withdrawn_is_an_error_that_names_the_copy(server):
    read(f"{server.url}/a.csv")
    server.files.clear()
    message = refusal(f"{server.url}/a.csv")
    assert "gone from its server" in message
    assert str(kept()[0].absolute()) in message


def test_another_protocol_is_revalidated_too(tmp_path):
    url = f"memory://{tmp_path.name}/a.csv"
    for content, rows in (CONTENT, ROWS), (NEW, NEW_ROWS):
        with fsspec.open(url, "wb") as file:
            file.write(content)
        assert read(url) == read(url) == rows


def test_the_ranks_of_one_launch_take_the_answer_that_the_first_got(server, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    read(f"{server.url}/a.csv")
    server.files["/a.csv"] = NEW
    assert (read(f"{server.url}/a.csv"), server.downloads) == (ROWS, 1)
    monkeypatch.setattr(os, "getppid", lambda: -1)
    assert read(f"{server.url}/a.csv") == NEW_ROWS


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "url",
    [
        "http://me:hunter2@{}/a.csv",
        "http://hunter2@{}/a.csv",
        "HTTP://hunter2@{}/a.csv",
        "http://{}/a.csv?token=hunter2",
        "zip://*.csv::simplecache::http://me:hunter2@{}/a.zip?sig=hunter3",
        "ftp://me:hunter2/3@{}/*.csv",
    ],
)
def test_a_redacted_url_holds_no_secret_and_is_never_requested(server, monkeypatch, url, stream):
    monkeypatch.setattr(Server, "verify_request", lambda *_: server.requests.append("a connection"))
    saved = redacted(url.format(server.url.removeprefix("http://")))
    assert ("hunter" in saved, is_redacted(saved), redacted(saved)) == (False, True, saved)
    assert "Give the whole URL again" in refusal(saved, stream=stream)
    assert server.requests == []


def test_what_is_no_secret_is_not_redacted():
    plain = ["a?.csv", "hf://datasets/a/b@v1/c-?.csv", "abfs://container@account/a.csv", "See https://a.b/?c=d"]
    arguments = {"train": plain, "text": {"template": "https://a.b/?q={text}"}}
    assert redact_urls(arguments) is arguments
