"""What is kept of a URL, and what an error says about it."""

import gzip
import hashlib
import socket
import socketserver
import threading
import traceback
from pathlib import Path

import pytest

from lightning_text_buckets.corpus import CorpusError, CorpusFile
from tests.corpus.reading import TEXT_ONLY, corpus, read, refusal, write
from tests.corpus.serving import CONTENT, ROWS, SHA256, kept

PAGES = [
    b"<!DOCTYPE html>\n<html><body>Sign in</body></html>\n",
    b"<meta charset=utf-8><title>Sign in</title>\n",
    b'\xef\xbb\xbf\n\n<!-- a note -->\n<HTML lang="en">\nSign in\n',
    b'<?xml version="1.0"?>\n<!DOCTYPE html PUBLIC "">\n',
]
both_modes = pytest.mark.parametrize("stream", [False, True])


@pytest.mark.parametrize("damaged", [CONTENT[:-6], CONTENT.replace(b"two", b"owt"), b""])
def test_a_damaged_copy_is_fetched_again_without_sha256(server, damaged):
    url, server.version_header = f"{server.url}/a.csv", "ETag"
    read(url)
    kept()[0].write_bytes(damaged)
    assert read(url) == read(url) == ROWS
    assert (server.downloads, len(kept())) == (2, 1)


def test_a_damaged_copy_is_not_read_when_the_server_is_gone(server):
    url = f"{server.url}/a.csv"
    read(url)
    kept()[0].write_bytes(CONTENT[:-6])
    server.files.clear()
    assert "404" in refusal(url)


@both_modes
@pytest.mark.parametrize("name", ["b.csv", "b.txt", "b.csv.gz", "b.parquet"])
@pytest.mark.parametrize("page", PAGES)
def test_an_html_page_is_refused_and_not_kept(server, page, name, stream):
    server.files[f"/{name}"] = page
    message = refusal(f"{server.url}/{name}", TEXT_ONLY, stream=stream)
    assert "HTML page" in message or (stream and name == "b.parquet")
    assert kept() == []


def test_html_that_is_asked_for_is_read(server):
    server.files = dict.fromkeys(["/a.html", "/a.txt"], PAGES[0])
    vouched = CorpusFile(f"{server.url}/a.txt", format="lines", sha256=hashlib.sha256(PAGES[0]).hexdigest())
    assert read(vouched, TEXT_ONLY) == read(CorpusFile(f"{server.url}/a.html", format="lines"), TEXT_ONLY)


def test_an_empty_body_is_not_kept(server):
    server.files["/b.csv"] = b""
    assert "b.csv" in refusal(f"{server.url}/b.csv")
    assert kept() == []
    server.files["/b.csv"] = CONTENT
    assert read(f"{server.url}/b.csv") == ROWS


@pytest.mark.parametrize("name", ["b.csv.gz", "b.parquet"])
def test_an_error_about_the_bytes_says_where_the_copy_is(server, name):
    server.files[f"/{name}"] = CONTENT
    message = refusal(f"{server.url}/{name}")
    assert message.count(str(kept()[0].absolute())) == 1


def test_a_cache_that_cannot_be_written_names_the_remedy(server):
    write("downloads", "a file, where a folder should be")
    message = refusal(f"{server.url}/a.csv")
    assert str(Path("downloads").absolute()) in message
    assert "cache_dir=" in message


@both_modes
@pytest.mark.parametrize(("name", "layers"), [("a.csv.gz", 1), ("a.csv.gz", 2), ("a.csv", 1)])
def test_content_encoding(server, name, layers, stream):
    packed = gzip.compress(CONTENT)
    server.files[f"/{name}"] = packed if layers == 1 else gzip.compress(packed)
    server.extra_headers = {"Content-Encoding": "gzip"}
    sha256 = hashlib.sha256(packed).hexdigest() if name.endswith(".gz") else SHA256
    url = f"{server.url}/{name}?download=1"
    assert read(url, stream=stream) == read(CorpusFile(url, sha256=sha256), stream=stream) == ROWS


class Ftp(socketserver.StreamRequestHandler):
    """Serves two files to the password `hunter2`, and quotes any other in its refusal."""

    def handle(self):
        self.say("220 ready")
        for line in self.rfile:
            command, _, argument = line.decode().strip().partition(" ")
            if command == "PASS":
                self.say("230 in" if argument == "hunter2" else f"530 {argument} is wrong")
            elif command == "PASV":
                listener = socket.create_server(("127.0.0.1", 0))
                self.say("227 (127,0,0,1,{},{})".format(*divmod(listener.getsockname()[1], 256)))
            elif command in ("MLSD", "RETR"):
                self.say("150 sending")
                listing = "".join(f"type=file;size={len(CONTENT)}; {n}.csv\r\n" for n in (1, 2))
                with listener, listener.accept()[0] as connection:
                    connection.sendall(CONTENT if command == "RETR" else listing.encode())
                self.say("226 sent")
            else:
                self.say({"USER": "331 password", "REST": "350 go on"}.get(command, "200 done"))

    def say(self, reply):
        self.wfile.write(f"{reply}\r\n".encode())


@pytest.fixture
def ftp():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Ftp) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def test_the_matches_of_a_glob_keep_the_host_and_the_login(ftp):
    shards = f"ftp://me:hunter2@{ftp}/data/*.csv"
    assert [part.name for part in corpus(shards).parts] == [f"ftp://{ftp}/data/{n}.csv" for n in (1, 2)]
    assert read(shards) == ROWS * 2


@both_modes
@pytest.mark.parametrize(
    "url",
    [
        "ftp://me:hunter3@{ftp}/a.csv",
        "ftp://me:hunter3@{ftp}/*.csv",
        "ftp://me:hunter2@{ftp}/data/*.tsv",
        "ftp://me:hunter2@{ftp}/data/3.csv",
        "ftp://me:hunter%403@{ftp}/a.csv",
        "ftp://me:hunter@3@{ftp}/a.csv",
        "zip://a.csv::ftp://me:hunter3@{ftp}/a.zip",
        "zip://*.csv::simplecache::ftp://me:hunter3@{ftp}/a.zip",
        "dir://a.csv::ftp://me:hunter3@{ftp}/data",
        "zip://a.csv::http://me:hunter3@{http}/a.zip?token=hunter4",
        "zip://*.csv::http://{http}/a.csv?token=hunter4",
        "http://me:hunter3/hunter4@{http}/a.csv",
        "nosuchscheme://me:hunter3/hunter4@{ftp}/*.csv",
        "memory://nothing/a.csv?sig=hunter3&v=1",
        "memory://me:hunter3@nothing/a.csv",
        " ftp://me:hunter3@{ftp}/a.csv",
    ],
)
def test_no_secret_reaches_a_message_or_a_traceback(server, ftp, url, stream):
    with pytest.raises(CorpusError) as raised:
        read(url.format(ftp=ftp, http=server.url.removeprefix("http://")), stream=stream)
    assert "hunter" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("url", ["{}/data@v1/a.csv", "{}/a::b.csv"])
def test_a_url_without_secrets_is_its_own_name(server, url):
    url = url.format(server.url)
    server.files[url.removeprefix(server.url)] = CONTENT
    assert (corpus(url).name, read(url)) == (url, ROWS)
