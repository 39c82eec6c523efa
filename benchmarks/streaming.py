"""Streams: memory as they grow, time to the first batch, speed beside `datasets`, and efficiency on 8 ranks.

Everything is tokenized with T5's tokenizer. Memory is the peak resident size of a process of its own.
"""

import argparse
import itertools
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch.distributed as dist

from benchmarks.tokenizing import MAX_LENGTH, MODEL, generate
from lightning_text_buckets import ClassificationDataModule, MaxTokens, Seq2SeqDataModule

PEER_BATCHES = 2000  # its rate is steady, and a whole pass would take many minutes


def in_new_processes(function, *argument_lists):
    with ProcessPoolExecutor(len(argument_lists), multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, *zip(*argument_lists, strict=True)))


def drain(batches, began):
    tokens, first = 0, None
    for batch in batches:
        first = first or time.perf_counter() - began
        tokens += int(batch["attention_mask"].sum() + (batch["labels"] != -100).sum())
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return first, tokens / (time.perf_counter() - began), megabytes


def ours(path):
    data = Seq2SeqDataModule(path, tokenizer=MODEL, streaming=True)
    began = time.perf_counter()
    data.setup("fit")
    return drain(data.train_dataloader(), began)


def theirs(path):
    import datasets
    from torch.utils.data import DataLoader
    from transformers import AutoTokenizer, DataCollatorForSeq2Seq

    began = time.perf_counter()
    tokenizer, columns = AutoTokenizer.from_pretrained(MODEL), ["source", "target"]

    def tokenize(rows):
        return tokenizer(rows["source"], text_target=rows["target"], truncation=True, max_length=MAX_LENGTH)

    rows = datasets.load_dataset(
        "csv", data_files=str(path), split="train", sep="\t", names=columns, na_filter=False, streaming=True
    )
    rows = rows.shuffle(0, buffer_size=16_384).map(tokenize, batched=True, remove_columns=columns)
    loader = DataLoader(rows, batch_size=128, collate_fn=DataCollatorForSeq2Seq(tokenizer))
    return drain(itertools.islice(loader, PEER_BATCHES), began)


def sizes_on_rank(rank, ranks, meeting_file, modules):
    """For each DataModule, this rank's real and padded tokens at each step."""
    dist.init_process_group("gloo", init_method=meeting_file.as_uri(), rank=rank, world_size=ranks)

    def sizes(batch):
        real = sum(int(lengths[: batch.num_rows].sum()) for lengths in batch.lengths.values())
        return real, batch["input_ids"].numel() + (batch["labels"].numel() if "target" in batch.lengths else 0)

    return [[sizes(batch) for batch in data.train_dataloader()] for data in modules]


def step_efficiency(data, folder, ranks):
    ntrex = {}
    for field, name in ("source", "src.eng"), ("target", "ref.deu"):
        lines = (data / f"corpora/ntrex/newstest2019-{name}.txt").read_bytes().splitlines(keepends=True)
        ntrex[field] = folder / field
        ntrex[field].write_bytes(b"".join(itertools.islice(itertools.cycle(lines), 100_000)))
    shared = {"tokenizer": MODEL, "streaming": True, "batching": MaxTokens(2048)}
    goemotions = {"text": 0, "label": 1, "task": "multilabel", "classes": range(28)}
    modules = {
        "goemotions": ClassificationDataModule(data / "corpora/goemotions/train.tsv", **goemotions, **shared),
        "ntrex, repeated to 100,000 pairs": Seq2SeqDataModule(ntrex, **shared),
    }
    arguments = [(rank, ranks, folder / "meeting", list(modules.values())) for rank in range(ranks)]
    print(f"\n| Stream, 2048 tokens, {ranks} ranks | Steps | Step efficiency |\n|---|---:|---:|")
    for name, *by_rank in zip(modules, *in_new_processes(sizes_on_rank, *arguments), strict=True):
        real, padded = np.transpose(by_rank)
        print(f"| {name} | {len(real)} | {real.sum() / (ranks * padded.max(axis=1).sum()):.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--lines", type=int, nargs="*", default=[1_000_000, 10_000_000])
    parser.add_argument("--ranks", type=int, default=8)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "pairs.tsv"
        step_efficiency(options.data, Path(scratch), options.ranks)
        print("\n| Stream | Lines | First batch, s | Million tokens a second | Peak MB |\n|---|---:|---:|---:|---:|")
        for lines in options.lines:
            generate(path, lines, options.data)
            sides = {"`datasets`": theirs, "ours": ours} if lines == options.lines[0] else {"ours": ours}
            for name, side in sides.items():
                ((first, speed, megabytes),) = in_new_processes(side, [path])
                print(f"| {name} | {lines:,} | {first:.1f} | {speed / 1e6:.2f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
