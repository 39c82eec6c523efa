"""A small table, the ways to compress it, and a server for it."""

import bz2
import gzip
import hashlib
import lzma
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pytest

CONTENT = b"text,label\none,a\ntwo,b\n"
ROWS = [("one", "a"), ("two", "b")]
SHA256 = hashlib.sha256(CONTENT).hexdigest()
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.begin()

    def do_GET(self):
        body = self.begin()
        self.server.downloads += 1
        self.wfile.write(body[: self.server.pause_at])
        if self.server.pause_at and self.server.resume.wait(10) and not self.server.hang_up:
            self.wfile.write(body[self.server.pause_at :])

    def begin(self):
        body = self.server.files.get(self.path.partition("?")[0])
        span = self.server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(404 if body is None else 206 if span else 200)
        if span:
            self.send_header("Content-Range", f"bytes {span[1]}-{span[2]}/{len(body)}")
            body = body[int(span[1]) : int(span[2]) + 1]
        for header in self.server.extra_headers.items():
            self.send_header(*header)
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.downloads, server.ranges = {"/a.csv": CONTENT}, 0, False
        server.pause_at, server.resume, server.hang_up = None, threading.Event(), False
        server.extra_headers = {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.resume.set()
        server.shutdown()


def kept():
    return [path for path in Path("downloads").rglob("*") if path.is_file() and path.suffix != ".lock"]
