"""From a large TSV of sentence pairs to a ready loader with T5's tokenizer, against `datasets`.

    pip install --no-deps --target tokenizers1 tokenizers==1.0.0
    python -m benchmarks.tokenizing --tokenizers1 tokenizers1 --tenfold

Each run is a process of its own with an empty cache, timed after its imports. The file is generated from the
words of real text. One word in twenty is made up on the spot, so that the vocabulary never stops growing:
repeated text would flatter a tokenizer that remembers words. Memory is read from /proc, so this needs Linux.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import numpy as np

MODEL = "google-t5/t5-small"
SAVED_TOKENIZER = "t5.json"  # a name needs transformers, which does not run on tokenizers 1.0
MAX_LENGTH = 512
NEW_WORD_SHARE = 0.05
LINES_PER_WRITE = 20_000


def generate(path: Path, lines: int, data: Path) -> None:
    comments = (data / "corpora/goemotions/train.tsv").read_text(encoding="utf-8").split("\n")
    news = (data / "corpora/ntrex/newstest2019-src.eng.txt").read_text(encoding="utf-8").split("\n")
    sentences = [words for line in comments + news if (words := line.split("\t")[0].replace('"', "").split())]
    lengths = np.array([len(words) for words in sentences])
    words = np.array([word for words in sentences for word in words], object)
    kinds = np.unique(words)
    heads = np.array([word[: len(word) // 2 + 1] for word in kinds], object)
    tails = np.array([word[len(word) // 2 :] for word in kinds], object)
    rng = np.random.default_rng(0)
    with path.open("w", encoding="utf-8") as file:
        for done in range(0, lines, LINES_PER_WRITE):
            ends = np.cumsum(rng.choice(lengths, 2 * min(LINES_PER_WRITE, lines - done)))
            drawn = rng.choice(words, ends[-1])
            new = np.flatnonzero(rng.random(len(drawn)) < NEW_WORD_SHARE)
            drawn[new] = rng.choice(heads, len(new)) + rng.choice(tails, len(new))
            gaps = np.full(len(drawn), " ", object)
            gaps[ends[0::2] - 1], gaps[ends[1::2] - 1] = "\t", "\n"
            file.write("".join(drawn + gaps))


def ours(path: str, cache: str, check: bool) -> dict:
    import tokenizers

    tokenizer = MODEL
    if hasattr(tokenizers.Tokenizer, "compile"):
        tokenizer = Path(path).with_name(SAVED_TOKENIZER)
        # torchmetrics imports transformers wherever it is installed, and that refuses to load beside 1.0.
        sys.modules["transformers"] = mock.Mock(__spec__=ModuleSpec("transformers", None))
    from lightning_text_buckets import Seq2SeqDataModule

    began = time.perf_counter()
    data = Seq2SeqDataModule(train=path, tokenizer=tokenizer, max_length=MAX_LENGTH, cache_dir=cache)
    data.setup("fit")
    setup = time.perf_counter() - began
    loader = data.train_dataloader()
    next(iter(loader))
    result = {"seconds": time.perf_counter() - began, "setup": setup}
    if check:  # T5 pads with 0, so padding adds nothing
        result["sum"] = sum(int(batch["input_ids"].sum() + batch["labels"].clamp(min=0).sum()) for batch in loader)
    return result


def theirs(path: str, cache: str, check: bool) -> dict:
    import datasets
    import pyarrow.compute as pc
    import tokenizers
    from huggingface_hub import hf_hub_download
    from torch.utils.data import DataLoader

    compiled = hasattr(tokenizers.Tokenizer, "compile")
    if not compiled:
        from transformers import AutoTokenizer, T5Tokenizer  # noqa: F401 (imported before the clock starts)
    datasets.disable_progress_bars()

    began = time.perf_counter()
    if compiled:  # transformers does not run on 1.0, so the library is called directly
        tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        tokenizer.truncation = tokenizers.Truncation(MAX_LENGTH)
        tokenizer = tokenizer.compile()

        def tokenize(rows):
            sides = {"input_ids": rows["source"], "labels": rows["target"]}
            return {key: [row.ids for row in tokenizer.encode_batch(texts)] for key, texts in sides.items()}
    else:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)

        def tokenize(rows):
            return tokenizer(rows["source"], text_target=rows["target"], truncation=True, max_length=MAX_LENGTH)

    columns = ["source", "target"]
    rows = datasets.load_dataset(
        "csv", data_files=path, split="train", sep="\t", names=columns, na_filter=False, cache_dir=cache
    )
    rows = rows.map(tokenize, batched=True, remove_columns=columns)
    next(iter(DataLoader(rows, batch_size=64, shuffle=True, collate_fn=list)))
    result = {"seconds": time.perf_counter() - began}
    if check:
        result["sum"] = sum(pc.sum(pc.list_flatten(rows.data[key])).as_py() for key in ("input_ids", "labels"))
    return result


def run(side: str, path: Path, cache: Path, library: Path | None, check: bool = False) -> dict:
    """One side's result, with the peak of its heap: mapped files are the kernel's to drop, so they are left out."""
    environment = dict(os.environ)
    if library:
        environment["PYTHONPATH"] = str(library.absolute())
    command = [sys.executable, "-m", __spec__.name, "--side", json.dumps([side, str(path), str(cache), check])]
    peak = 0
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
        while child.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
                peak = max(peak, int(found[1]))
            time.sleep(0.02)
        if child.returncode:
            raise SystemExit(f"{side} failed")
        return json.loads(child.stdout.readlines()[-1]) | {"heap": peak / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lines", type=int, default=1_000_000)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--tokenizers1", type=Path, help="a folder that holds tokenizers 1.0")
    parser.add_argument("--tenfold", action="store_true", help="also run our side on ten times the lines")
    parser.add_argument("--side", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        import tokenizers

        side, *arguments = options.side
        print(json.dumps({"ours": ours, "theirs": theirs}[side](*arguments) | {"version": tokenizers.__version__}))
        return

    from lightning_text_buckets.tokens import resolve_tokenizer

    libraries = [None, options.tokenizers1] if options.tokenizers1 else [None]
    with tempfile.TemporaryDirectory() as scratch:
        folder, results = Path(scratch), []
        resolve_tokenizer(MODEL).save(folder / SAVED_TOKENIZER)  # and so neither side is timed downloading it
        path = folder / "pairs.tsv"
        generate(path, options.lines, options.data)
        print(f"{options.lines:,} lines, {path.stat().st_size / 1e6:.0f} MB, {os.cpu_count()} cores\n")
        for at, library in enumerate(libraries):
            results.append(("`load_dataset` + `map`", run("theirs", path, folder / f"theirs{at}", library, True)))
            results.append(("ours", run("ours", path, folder / f"ours{at}", library, True)))
        if len({result["sum"] for _, result in results}) > 1:
            raise SystemExit(f"The sides made different ids: {results}")
        print("| Pipeline | tokenizers | Seconds | Speed-up | On the same version | Peak heap, MB |")
        print("|---|---|---:|---:|---:|---:|")
        for at, (name, result) in enumerate(results):
            first, same = (results[base][1]["seconds"] / result["seconds"] for base in (0, at - at % 2))
            print(
                f"| {name} | {result['version']} | {result['seconds']:.1f} | {first:.1f} | {same:.1f} "
                f"| {result['heap']:.0f} |"
            )

        warm = run("ours", path, folder / "ours0", None)
        print(f"\nWarm: `setup()` takes {warm['setup']:.2f} s; the first batch comes at {warm['seconds']:.2f} s.")

        if options.tenfold:
            print("\n| Lines | tokenizers | Seconds | Peak heap, MB |\n|---:|---|---:|---:|")
            for lines in (options.lines, 10 * options.lines):
                generate(path, lines, options.data)
                result = run("ours", path, folder / f"size{lines}", libraries[-1])
                print(f"| {lines:,} | {result['version']} | {result['seconds']:.1f} | {result['heap']:.0f} |")


if __name__ == "__main__":
    main()
