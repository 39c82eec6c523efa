"""A cache that several ranks, or several machines, use at once."""

import os
import time
from pathlib import Path
from threading import Barrier

import pytest
from filelock import FileLock

from lightning_text_buckets.common import locks, verification
from lightning_text_buckets.store.cache import Cache
from tests.corpus.reading import read
from tests.corpus.serving import CONTENT, ROWS, kept, server  # noqa: F401
from tests.ranks import on_ranks
from tests.store.test_cache import assert_whole, build, never, open_entry, unfinished


def be_machine(name, patch=setattr):
    """Give this process a name of its own, and locks that no other machine sees."""
    patch(locks, "machine", lambda: name)
    patch(locks, "FileLock", lambda path, timeout: FileLock(f"{name}-{path.name}", timeout=timeout))


def meet(point):
    Path(f"{point}-{os.environ['RANK']}").touch()
    give_up = time.monotonic() + 60
    while len(list(Path().glob(f"{point}-*"))) < 2:
        assert time.monotonic() < give_up, f"the other rank did not reach {point}"
        time.sleep(0.01)


def work_beside_another_machine(url):
    def interrupted(writer):
        meta = build(writer)
        meet("building")
        return meta

    be_machine(f"machine{os.environ['RANK']}")
    assert_whole(open_entry(interrupted))
    return read(url)


def count_readings_of_a_warm_start():
    readings, compare = [], verification._compare

    def slowly(checksums):
        readings.append(time.sleep(0.2))
        compare(checksums)

    verification._compare = slowly
    meet("starting")
    assert_whole(open_entry(never))
    return len(readings)


@pytest.fixture
def readings(monkeypatch):
    calls, compare = [], verification._compare
    monkeypatch.setattr(verification, "_compare", lambda checksums: calls.append(compare(checksums)))
    return calls


def verified_entry():
    path = open_entry().path
    time.sleep(0.02)  # a file as young as the clock's last tick gets no receipt
    open_entry(never)
    return path


@pytest.mark.ranks
def test_two_machines_build_one_entry_and_download_one_file(server):  # noqa: F811
    def once_both_have_asked(handler):
        both.wait()
        handler.wfile.write(handler.begin())

    both, server.faults = Barrier(2, timeout=60), [once_both_have_asked] * 2
    assert on_ranks(2, work_beside_another_machine, f"{server.url}/a.csv") == [ROWS, ROWS]
    assert (server.downloads, [copy.read_bytes() for copy in kept()]) == (2, [CONTENT])
    assert not unfinished()
    assert_whole(open_entry(never))


def test_a_build_on_another_machine_is_removed_only_after_a_long_silence(monkeypatch):
    with monkeypatch.context() as elsewhere:
        be_machine("elsewhere", elsewhere.setattr)
        (theirs := locks.partial_of(open_entry().path)).mkdir()
    (theirs / "0.bin").touch()
    os.utime(theirs, (0, 0))
    open_entry(key="second")
    assert unfinished() == [theirs]
    os.utime(theirs / "0.bin", (0, 0))
    open_entry(key="third")
    assert not unfinished()


@pytest.mark.ranks
def test_ranks_that_start_together_verify_once():
    for receipt in open_entry().path.glob("*.verified"):
        receipt.unlink()
    assert sum(on_ranks(2, count_readings_of_a_warm_start)) == 1


def test_a_receipt_holds_for_one_machine_and_a_few_minutes(readings, monkeypatch):
    path = verified_entry()
    readings.clear()
    open_entry(never)
    assert len(readings) == 0
    (receipt,) = path.glob("*.verified")
    os.utime(receipt, (time.time() - verification.RECEIPT_SECONDS,) * 2)
    open_entry(never)
    assert len(readings) == 1
    be_machine("elsewhere", monkeypatch.setattr)
    open_entry(never)
    assert len(readings) == 2


def test_a_download_has_a_receipt_too(server, readings):  # noqa: F811
    server.files["/large.csv"] = b"text,label\n" + b"some more text,a\n" * 5000
    rows = read(f"{server.url}/large.csv")
    time.sleep(0.02)
    read(f"{server.url}/large.csv")
    readings.clear()
    assert (read(f"{server.url}/large.csv"), len(readings)) == (rows, 0)


def test_damage_that_keeps_the_size_and_the_time_voids_the_receipt():
    file = verified_entry() / "0.bin"
    before = file.stat()
    with file.open("r+b") as stream:
        stream.write(b"x")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.warns(UserWarning, match="is damaged"):
        assert_whole(Cache().entry("key", build, description="Testing"))
