"""The real torchrun, with ranks that are forked, since each new interpreter takes ten seconds to import Lightning."""

import os
import runpy
import sys
from pathlib import Path

import pytorch_lightning as pl
from torch.distributed.run import main


def torchrun(options, module, *arguments):
    """Call it through `on_ranks`. Where that starts several, each is a node. What they print is in torchrun.log."""
    with Path("torchrun.log").open("a") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    node = f"--node-rank={os.environ['RANK']}"
    main([*options, node, "--start-method=fork", "--run-path", __file__, module, *arguments])


if __name__ == "__main__":
    pl.utilities.rank_zero_only.rank = int(os.environ["RANK"])  # as importing Lightning would have set it
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
