"""A file or a folder is whole or absent."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_text_buckets.common.atomic import atomic_write, remove_unfinished


def write_folder(name, *files, then=lambda: None):
    with atomic_write(name) as folder:
        folder.mkdir()
        for file in files:
            (folder / file).write_text(file)
        then()


def fill_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_folder_is_replaced_whole_or_not_at_all():
    write_folder("out/model", "weights", "old vocabulary")
    with pytest.raises(OSError, match=r"No space left on device: 'out/model'"):
        write_folder("out/model", "other weights", then=fill_disk)
    assert sorted(map(str, Path("out").rglob("*"))) == ["out/model", "out/model/old vocabulary", "out/model/weights"]
    write_folder("out/model", "weights")
    assert sorted(map(str, Path("out").rglob("*"))) == ["out/model", "out/model/weights"]


def test_a_file_keeps_its_link_and_its_permissions_and_replaces_no_folder():
    Path("private").write_text("old")
    Path("private").chmod(0o600)
    Path("link.csv").symlink_to("private")
    with atomic_write("link.csv") as file:
        file.write_text(file.suffix)
        assert Path("private").read_text() == "old"
    assert (Path("private").read_text(), Path("private").stat().st_mode & 0o777) == (".csv", 0o600)
    write_folder("folder", "kept")
    with pytest.raises(IsADirectoryError), atomic_write("folder") as file:
        file.write_text("new")
    assert Path("folder/kept").exists()


def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    with atomic_write("pipe") as file:
        assert file == Path("pipe")


def test_a_killed_writer_leaves_no_part_under_the_name():
    code = """if True:
        import os
        from lightning_text_buckets.common.atomic import atomic_write
        with atomic_write("out/metrics.json") as file:
            file.write_text("{")
            os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert not Path("out/metrics.json").exists()
    remove_unfinished(Path("out"))
    assert list(Path("out").iterdir()) == []
