"""A small table, the ways to compress it, and a server for it."""

import bz2
import gzip
import hashlib
import lzma
import re
import socket
import struct
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pytest

from lightning_text_buckets.corpus.sources import http_file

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
        self.server.downloads += 1
        self.server.requests.append((self.path, self.headers))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault:
            fault(self)
            return
        body = self.begin()
        self.wfile.write(body[: self.server.pause_at])
        if self.server.pause_at and self.server.resume.wait(10) and not self.server.hang_up:
            self.wfile.write(body[self.server.pause_at :])

    def begin(self):
        whole = body = self.server.files.get(self.path.partition("?")[0])
        span = self.server.ranges and body and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if span and int(span[1]) >= len(body):
            return self.reply(416)
        self.send_response(404 if body is None else 206 if span else 200)
        if span:
            body = body[int(span[1]) : int(span[2] or len(body)) + 1]
            self.send_header("Content-Range", f"bytes {span[1]}-{int(span[1]) + len(body) - 1}/{len(whole)}")
        if self.server.version_header and whole:
            self.send_header(self.server.version_header, f'"{hashlib.sha256(whole).hexdigest()}"')
        for header in self.server.extra_headers.items():
            self.send_header(*header)
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for header in {**dict(headers), "Content-Length": str(len(body))}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)
        return b""

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Serves `files`. Each of `faults` answers one request in its place, and None lets one pass."""

    def __init__(self, handler=Handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.files, self.downloads, self.ranges = {"/a.csv": CONTENT}, 0, False
        self.pause_at, self.resume, self.hang_up = None, threading.Event(), False
        self.extra_headers, self.version_header, self.faults, self.requests = {}, None, [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *request):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # a reader may leave before the body ends
            super().handle_error(*request)

    def __exit__(self, *_):
        self.resume.set()
        self.shutdown()
        self.server_close()


def refuse(status, headers=()):
    return lambda handler: handler.reply(status, headers)


def drop(after, how="close", then=None):
    """A fault that sends so many bytes of the body, and then closes, resets or stalls the connection."""

    def fault(handler):
        handler.wfile.write(handler.begin()[:after])
        if then:
            then()
        if how == "reset":
            handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            handler.connection.close()
        elif how == "stall":
            handler.server.resume.wait(10)

    return fault


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(http_file, "RETRY", http_file.RETRY.new(backoff_factor=0))
    with Server() as server:
        yield server


def kept():
    return [
        path
        for path in Path("downloads").rglob("*")
        if path.is_file() and path.suffix not in (".lock", ".json", ".verified")
    ]
