"""Makes the files of token counts that `efficiency`, `planning` and `packing` read.

    python -m benchmarks.lengths [--data ../shared] [--out FOLDER] [--only ntrex]

It reads `DATA/corpora` and writes `DATA/lengths/NAME.npy`, of shape `[rows, fields]`. A file that is there already is
compared and left as it is. The counts come from transformers itself, so that they owe nothing to the library.
"""

import argparse
import csv
import json
import sys
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

TOKENIZER = "google-t5/t5-small"
MAX_LENGTH = 512


def lines(path):
    with path.open(encoding="utf-8") as file:
        return [line.removesuffix("\n") for line in file]


def banking77(folder):
    with (folder / "train.csv").open(encoding="utf-8", newline="") as file:
        return [[row["text"]] for row in csv.DictReader(file)]


def goemotions(folder):
    with (folder / "train.tsv").open(encoding="utf-8", newline="") as file:
        return [row[:1] for row in csv.reader(file, delimiter="\t")]


def scitldr(folder):
    papers = (json.loads(line) for split in ("train", "dev", "test") for line in lines(folder / f"{split}.jsonl"))
    return [[" ".join(paper["source"]), paper["target"][0]] for paper in papers]


def ntrex(folder):
    english = lines(folder / "newstest2019-src.eng.txt")
    targets = (lines(folder / f"newstest2019-ref.{language}.txt") for language in ("deu", "fra"))
    return [pair for target in targets for pair in zip(english, target, strict=True)]


def gsm8k(folder):
    return [[row["question"], row["answer"]] for row in map(json.loads, lines(folder / "train.jsonl"))]


TEXTS = {read.__name__: read for read in (banking77, goemotions, scitldr, ntrex, gsm8k)}
NAMES = [*TEXTS, "openchat"]


def count_tokens(name, folder, tokenizer):
    if name == "openchat":  # published as lengths, under another tokenizer
        return np.array(json.loads((folder / "testdata.json").read_text(encoding="utf-8")), np.int16)[:, None]
    fields = zip(*TEXTS[name](folder), strict=True)
    encoded = (tokenizer(list(texts), truncation=True, max_length=MAX_LENGTH)["input_ids"] for texts in fields)
    return np.array([list(map(len, ids)) for ids in encoded], np.int16).T


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--out", type=Path, help="in place of DATA/lengths")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    options = parser.parse_args()

    tokenizer, faults = AutoTokenizer.from_pretrained(TOKENIZER), []
    for name in options.only:
        path = (options.out or options.data / "lengths") / f"{name}.npy"
        try:
            lengths = count_tokens(name, options.data / "corpora" / name, tokenizer)
        except FileNotFoundError as error:
            if path.exists():
                print(f"{path} is not checked, as there is no {error.filename}")
            else:
                faults.append(f"{path} is not made, as there is no {error.filename}")
            continue
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, np.ascontiguousarray(lengths))
            print(f"{path} is made, with {len(lengths):,} rows")
        elif np.array_equal(np.load(path), lengths):
            print(f"{path} is right, in all {len(lengths):,} rows")
        else:
            faults.append(f"{path} holds other lengths than the corpus. Delete it to have it made again.")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
