import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from lightning_text_buckets.tokens import Cache
from tests.tokens.helpers import python


def build(writer):
    writer.append("source/ids", np.arange(3, dtype=np.uint16))
    writer.append("flags", np.array([True, False, False])[::2])
    writer.append("source/ids", np.arange(3, 50_000, dtype=np.uint16))
    writer.append("nothing", np.empty(0, np.float32))
    writer.advance(2)
    return {"rows": 2, "classes": ("é", 1)}


def never(writer):
    pytest.fail("the entry was built again")


def open_entry(build=build, key="key"):
    return Cache().entry(key, build, description="Testing")


def assert_whole(entry):
    assert entry.meta == {"rows": 2, "classes": ["é", 1]}
    assert {name: (array.dtype.name, array.tolist()) for name, array in entry.arrays.items()} == {
        "source/ids": ("uint16", list(range(50_000))),
        "flags": ("bool", [True, False]),
        "nothing": ("float32", []),
    }


def unfinished():
    return list(Cache().directory.glob("*/*.partial"))


def start_build(key):
    """A process that is halfway through a build, and finishes when it reads a line."""
    code = f"""
import numpy as np
from lightning_text_buckets.tokens import Cache
def build(writer):
    writer.append("ids", np.arange(100_000))
    print(flush=True)
    return input()
Cache().entry({key!r}, build, description="Testing")
"""
    child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdout.readline()
    return child


def test_an_entry_is_built_once_and_quietly(capfd):
    assert_whole(open_entry(key={"a": 1, "b": 2}))
    assert_whole(open_entry(never, key={"b": 2, "a": 1}))
    assert open_entry(lambda writer: "other", key={"a": 1, "b": 3}).meta == "other"
    assert capfd.readouterr() == ("", "")


def test_arrays_are_plain_and_read_only_and_pickle_as_a_path():
    entry = open_entry()
    assert all(type(array) is np.ndarray and not array.flags.writeable for array in entry.arrays.values())
    assert len(pickle.dumps(entry)) < 1000
    assert_whole(pickle.loads(pickle.dumps(entry)))


def test_the_directory(tmp_path, monkeypatch):
    assert Cache().directory == Path(os.environ["LTB_CACHE_DIR"])
    assert pickle.loads(pickle.dumps(Cache("here"))).directory == tmp_path / "here"
    monkeypatch.delenv("LTB_CACHE_DIR")
    assert "lightning-text-buckets" in Cache().directory.parts


DAMAGE = {
    "a changed byte": lambda path: path.write_bytes(path.read_bytes().replace(b"2", b"3", 1).replace(b"\0", b"3", 1)),
    "cut short": lambda path: os.truncate(path, 10),
    "emptied": lambda path: os.truncate(path, 0),
    "grown": lambda path: path.write_bytes(path.read_bytes() + b"xx"),
    "gone": Path.unlink,
}


@pytest.mark.parametrize("file", ["0.bin", "small.bin", "manifest.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again(file, damage):
    DAMAGE[damage](open_entry().path / file)
    with pytest.warns(UserWarning, match="is damaged"):
        assert_whole(open_entry())
    assert_whole(open_entry(never))


def test_changed_metadata_is_damage_too():
    manifest = open_entry().path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"rows": 2', '"rows": 3'))
    with pytest.warns(UserWarning, match="is damaged"):
        assert_whole(open_entry())


@pytest.mark.parametrize("values", [np.zeros(2, np.int8), np.zeros((2, 2), np.uint16), np.array([None])])
def test_a_failed_build_leaves_nothing(values):
    with pytest.raises(ValueError, match="source/ids"):
        open_entry(lambda writer: [build(writer), writer.append("source/ids", values)])
    assert not unfinished()
    assert_whole(open_entry())


def test_a_second_process_waits_for_the_first():
    with start_build("key") as child:
        open_entry(key="another")
        assert len(unfinished()) == 1  # a build that is running is not swept away
        child.stdin.write(b"theirs\n")
        child.stdin.flush()
        assert open_entry(never).meta == "theirs"


@pytest.mark.parametrize("next_key", ["key", "another"])
def test_the_next_build_clears_up_after_a_killed_one(next_key):
    with start_build("key") as child:
        child.send_signal(signal.SIGKILL)
    assert unfinished()
    assert_whole(open_entry(key=next_key))
    assert not unfinished()


def test_a_disk_that_takes_no_more_is_a_clear_error():
    code = """
import resource, numpy as np
from lightning_text_buckets.tokens import Cache
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    Cache().entry("key", lambda writer: writer.append("ids", np.arange(200)), description="Testing")
except OSError as error:
    print(error)
"""
    assert f"Cannot write to the cache in {Cache().directory}" in python(code)
    assert not unfinished()
    assert_whole(open_entry())


@pytest.mark.parametrize("mode", [0o555, 0o000])
def test_a_cache_that_may_not_be_written_is_a_clear_error(mode, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # unlike tmp_path, another user can reach it
        monkeypatch.setenv("LTB_CACHE_DIR", folder)
        open_entry().path.parent.chmod(mode)
        Path(folder).chmod(0o755)
        user = os.geteuid()
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            assert Cache().holds("key") == bool(mode)
            if mode:
                assert_whole(open_entry(never))
            with pytest.raises(PermissionError, match=f"cache in {folder}.*writable.*cache_dir="):
                open_entry(key="another")
        finally:
            os.seteuid(user)


def test_a_cache_that_is_a_file_is_a_clear_error():
    Cache().directory.touch()
    with pytest.raises(OSError, match=f"cache in {Cache().directory}.*cache_dir="):
        open_entry()


def test_another_files_error_is_not_blamed_on_the_cache():
    Path("file").touch()
    with pytest.raises(NotADirectoryError, match=r"^(?!.*cache_dir=)"):
        open_entry(lambda writer: Path("file/below").read_text())
