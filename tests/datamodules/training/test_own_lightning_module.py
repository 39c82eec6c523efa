"""A module of the user's that is called `lightning` is neither run nor taken for Lightning."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from lightning_text_buckets import ClassificationDataModule, PaddingMonitor
assert len(ClassificationDataModule([{"text": "a", "label": "a"}, {"text": "b", "label": "b"}]).train_dataloader())
"""


@pytest.mark.parametrize("files", [["lightning.py"], ["lightning/__init__.py", "lightning/pytorch.py"]], ids=str)
def test_a_users_own_lightning_is_left_alone(files):
    for file in map(Path, files):
        file.parent.mkdir(exist_ok=True)
        file.write_text("raise SystemExit('the module of the user was run')")
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
