"""Runs benchmarks with their defaults, one after another. Each has options of its own: see its `--help`."""

import argparse
import subprocess
import sys

BATCHING = ["efficiency", "planning", "packing", "loader", "packed_loader", "training", "quality"]
BESIDE_TRAINERS = ["finetuning", "decoder", "shared_prefixes", "preference", "embedding", "labels", "chat_templates"]
OTHERS = [
    "step",
    "tokenizing",
    "preparing",
    "streaming",
    "stream_ranks",
    "predicting",
    "long_rows",
    "lr_finder",
    "workers",
]
ON_A_CPU = ["lengths", *BATCHING, *BESIDE_TRAINERS, *OTHERS]
WITHOUT_DATA = ["step", "loader", "packed_loader", "long_rows", "workers", "gpu"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*ON_A_CPU, "gpu"], default=ON_A_CPU)
    parser.add_argument("--data", default="../shared", help="the folder that holds corpora/ and lengths/")
    options = parser.parse_args()
    for name in options.only:
        print(f"\n## {name}\n", flush=True)
        data = [] if name in WITHOUT_DATA else ["--data", options.data]
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *data], check=True)


if __name__ == "__main__":
    main()
