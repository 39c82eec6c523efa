"""The peak memory of `ltb-predict` with scores, as the rows grow in number.

The rows are banking77's, repeated, and the model is a tiny one with its 77 classes. Each run is a process of its own
with an empty cache, and memory is its peak resident size.
"""

import argparse
import csv
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TINY = "model.width=8", "model.layers=1", "model.heads=1", "trainer.max_steps=1", "callbacks.lr_finder.enabled=false"


def ltb(command, folder, *arguments):
    """Run a command, and return its use of resources."""
    line = [sys.executable, "-m", f"lightning_text_buckets.cli.{command}", "trainer=cpu", *arguments]
    environment = os.environ | {"LTB_CACHE_DIR": str(folder / "cache")}
    line += ["trainer.enable_progress_bar=false", f"hydra.run.dir={folder / command}"]
    _, status, usage = os.wait4(subprocess.Popen(line, env=environment, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"ltb-{command} failed")
    return usage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 500_000])
    parser.add_argument("--format", default="parquet", choices=["parquet", "jsonl", "csv"])
    options = parser.parse_args()

    train = (options.data / "corpora/banking77/train.csv").absolute()
    with train.open(newline="", encoding="utf-8") as file:
        texts = [[row["text"]] for row in csv.DictReader(file)]
    with tempfile.TemporaryDirectory() as scratch:
        folder, peaks = Path(scratch), []
        ltb("train", folder, "data=classification", f"data.train={train}", "data.label=category", *TINY)
        print("| Rows | Peak resident MB | Against the first | CPU seconds |\n|---:|---:|---:|---:|")
        for rows in options.rows:
            with (folder / "new.csv").open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows(itertools.chain([["text"]], itertools.islice(itertools.cycle(texts), rows)))
            files = f"data.predict={folder}/new.csv", f"output={folder}/predictions.{options.format}"
            usage = ltb("predict", folder, f"ckpt_path={folder}/train/last.ckpt", *files, "scores=true")
            peaks.append(usage.ru_maxrss / 1024)
            seconds = usage.ru_utime + usage.ru_stime
            print(f"| {rows:,} | {peaks[-1]:.0f} | {peaks[-1] / peaks[0]:.2f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
