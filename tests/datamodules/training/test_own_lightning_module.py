"""A module of the user's that is called `lightning` is neither run nor taken for Lightning."""

import subprocess
import sys
from pathlib import Path

from lightning_text_buckets.datamodules.lightning_state.namespaces import _has_lightning_package

PROGRAM = """
from lightning_text_buckets import ClassificationDataModule, PaddingMonitor
assert len(ClassificationDataModule([{"text": "a", "label": "a"}, {"text": "b", "label": "b"}]).train_dataloader())
"""


def test_a_users_own_lightning_is_left_alone(monkeypatch):
    for file in map(Path, ["package/lightning/__init__.py", "package/lightning/pytorch.py", "lightning.py"]):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("raise SystemExit('the module of the user was run')")
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
    monkeypatch.delitem(sys.modules, "lightning")
    monkeypatch.syspath_prepend(Path("package").resolve())
    assert not _has_lightning_package()
