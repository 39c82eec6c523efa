"""Records what a release does, for later releases to be held to. Run it with that release installed:

python -m tests.releases.record tests/fixtures/v2
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from tests.cli.running import ltb
from tests.ranks import on_ranks
from tests.releases import cases

STEPS_A_RUN = 3
COMMAND = [
    *("data=classification", "data.train=large.csv", "data.val_fraction=0.1", "batching.max_tokens=96"),
    *("model.width=4", "model.heads=1", "model.lr=0.01", "trainer=cpu", "trainer.max_epochs=2"),
]


def record_checkpoint(name, world_sizes, folder):
    """Save the checkpoint, and return the steps that each rank takes from it."""
    saved = None
    for run, world_size in enumerate(world_sizes, 1):
        on_ranks(world_size, cases.train, name, saved, run * STEPS_A_RUN, f"{run}.ckpt")
        saved = f"{run}.ckpt"
    shutil.copy(saved, folder / f"{name}.ckpt")
    steps = on_ranks(world_sizes[-1], cases.train, name, saved)
    if len(world_sizes) == 1:
        assert steps == [unbroken[STEPS_A_RUN:] for unbroken in on_ranks(world_sizes[0], cases.train, name)]
    return steps


def record_command(folder):
    shutil.copy(cases.file("large.csv"), "large.csv")
    ltb("train", *COMMAND, f"trainer.max_steps={STEPS_A_RUN}", "hydra.run.dir=run")
    checkpoint = torch.load("run/last.ckpt", weights_only=True)
    checkpoint["ltb_config"]["folder"] = "."  # the one change: a fixture names no folder of the machine that made it
    torch.save(checkpoint, folder / "command.ckpt")
    ltb("predict", "ckpt_path=run/last.ckpt", "data.predict=large.csv", "output=labels.txt")
    ltb("train", *COMMAND, cases.NOTE_STEPS)
    return {"steps": cases.Steps.taken[STEPS_A_RUN:], "predictions": "".join(Path("labels.txt").read_text().split())}


def main():
    folder = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["LTB_CACHE_DIR"] = scratch
        batches = {str(size): on_ranks(size, cases.every_batch) for size in (1, 3)} | {"large": cases.large_streams()}
        resumed = {name: record_checkpoint(name, sizes, folder) for name, (_, sizes) in cases.CHECKPOINTS.items()}
        resumed["command"] = record_command(folder)
        torch.save({"arguments": cases.arguments(), "tokenizer": cases.vocabulary()}, folder / "hyperparameters.pt")
    (folder / "batches.json").write_text(json.dumps(batches, indent=0) + "\n")
    (folder / "resumed.json").write_text(json.dumps(resumed) + "\n")


if __name__ == "__main__":
    main()
