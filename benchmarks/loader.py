"""Tokens a second from the train loader of a `Seq2SeqDataModule`, against two peers given the same batches."""

import argparse
import statistics
import tempfile
import time

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForSeq2Seq

from lightning_text_buckets import MaxTokens, Seq2SeqDataModule, TokenIds

VOCAB_SIZE = 32_000


def random_side(rng, lengths):
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, rng.integers(3, VOCAB_SIZE, offsets[-1]))


def random_pairs(count):
    """About 30 tokens a side, with the skew and the correlation of translated sentences."""
    rng = np.random.default_rng(0)
    source = rng.gamma(4, 7.5, count)
    lengths = [np.clip(side.round(), 2, 200).astype(int) for side in (source, source * rng.lognormal(0, 0.2, count))]
    return pa.table({"source": random_side(rng, lengths[0]), "target": random_side(rng, lengths[1])})


def pad_pairs(examples):
    sources, targets = zip(*examples, strict=True)
    input_ids = pad_sequence(sources, batch_first=True)
    labels = pad_sequence(targets, batch_first=True, padding_value=-100)
    return {"input_ids": input_ids, "attention_mask": input_ids != 0, "labels": labels}


def seconds_for(loader):
    began = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100_000)
    parser.add_argument("--epochs", type=int, default=5, help="the median of these is reported")
    options = parser.parse_args()

    table = random_pairs(options.pairs)
    tokens = sum(len(column.combine_chunks().flatten()) for column in table.columns)
    tensors = [tuple(map(torch.tensor, row.values())) for row in table.to_pylist()]
    arrow = datasets.Dataset(table.rename_columns(["input_ids", "labels"]))
    collator = DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained("google-t5/t5-small"))

    seconds = {}
    with tempfile.TemporaryDirectory() as cache:
        tokenizer = TokenIds(VOCAB_SIZE, bos_id=1, eos_id=2)
        ours = Seq2SeqDataModule(
            table, tokenizer=tokenizer, batching=MaxTokens(4096), cache_dir=cache
        ).train_dataloader()
        for epoch in range(1, options.epochs + 1):
            ours.sampler.set_epoch(epoch)
            # Our time includes planning the epoch and making decoder_input_ids; the peers are handed the plan.
            seconds.setdefault("ours", []).append(seconds_for(ours))
            batches = list(ours.sampler)
            peers = {
                "tensors in a list, `pad_sequence`": DataLoader(tensors, batch_sampler=batches, collate_fn=pad_pairs),
                "`datasets`, `DataCollatorForSeq2Seq`": DataLoader(arrow, batch_sampler=batches, collate_fn=collator),
            }
            for name, loader in peers.items():
                seconds.setdefault(name, []).append(seconds_for(loader))

    print("| Loader | Million tokens a second | ms a batch | Ours is faster by |\n|---|---:|---:|---:|")
    for name, times in seconds.items():
        took = statistics.median(times)
        ratio = took / statistics.median(seconds["ours"])
        print(f"| {name} | {tokens / took / 1e6:.1f} | {took / len(batches) * 1e3:.2f} | {ratio:.1f} |")


if __name__ == "__main__":
    main()
