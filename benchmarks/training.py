"""Time and quality of one model for equal steps, on random batches and on ours.

Runs on a GPU where there is one. Times are of `fit` alone: by the clock on a GPU, and otherwise CPU time.
"""

import argparse
import logging
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch

from benchmarks.side_by_side import least_setting
from lightning_text_buckets import ClassificationDataModule, MaxTokens, Packed, Seq2SeqDataModule, WordVocab
from lightning_text_buckets.models import TransformerClassifier, TransformerSeq2Seq


@dataclass(frozen=True)
class RandomBatches:
    count: int

    def group(self, lengths, rng):
        return np.array_split(rng.permutation(len(lengths)), self.count)


def without_loss_scale(batch):
    batch.loss_scale = 1.0
    return batch


def banking77(folder, **options):
    files = {split: folder / f"banking77/{split}.csv" for split in ("train", "test")}
    data = ClassificationDataModule(**files, label="category", tokenizer=WordVocab(lowercase=True), **options)
    return data, TransformerClassifier.from_data(data)


def e2e(folder, **options):
    files = {"train": folder / "e2e/devset.csv", "test": folder / "e2e/testset_w_refs.csv"}
    data = Seq2SeqDataModule(**files, source="mr", target="ref", group_references=True, **options)
    return data, TransformerSeq2Seq.from_data(data)


# For each corpus: how to load it, its budget, epochs and seeds, and its metrics with their display factors.
TASKS = {
    "banking77": (banking77, 1024, 6, 6, {"accuracy": 100}),
    "e2e": (e2e, 1024, 3, 3, {"bleu": 1, "loss": 1}),
}
LINES = {
    "random": "random",
    "max_tokens": "`MaxTokens`, times `loss_scale`",
    "plain_mean": "`MaxTokens`, plain mean",
    "packed": "`Packed`, times `loss_scale`",
}
SEQUENCES = 8  # in a packed batch


def run(load, folder, epochs, seed, **options):
    pl.seed_everything(seed, verbose=False)
    data, model = load(folder, seed=seed, eval_batching=MaxTokens(4096), **options)
    steps = len(data.train_dataloader())
    trainer = pl.Trainer(max_epochs=epochs, devices=1, barebones=True)
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time
    began = clock()
    trainer.fit(model, data)
    seconds = clock() - began
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    (metrics,) = pl.Trainer(devices=1, **quiet).test(model, data, verbose=False)
    return {"steps": steps * epochs, "seconds": seconds, **metrics}


def options_of_lines(load, folder, budget, seed):
    """The DataModule's options for each line of the table. All take about as many steps as `MaxTokens` does."""

    def count_steps(policy):
        return len(load(folder, seed=seed, batching=policy)[0].train_dataloader())

    def packed(width):
        return Packed(SEQUENCES * width, width=width)

    steps = count_steps(MaxTokens(budget))
    longest = max(length for length, _ in load(folder)[0].longest_rows("train").values())
    width = least_setting(lambda width: count_steps(packed(width)), range(longest, budget), steps)
    return {
        "random": {"batching": RandomBatches(steps), "transform": without_loss_scale},
        "max_tokens": {"batching": MaxTokens(budget)},
        "plain_mean": {"batching": MaxTokens(budget), "transform": without_loss_scale},
        "packed": {"batching": packed(width)},
    }


def compare(corpus, folder, lines, seeds):
    load, budget, epochs, usual_seeds, metrics = TASKS[corpus]
    runs, seeds = {LINES[line]: [] for line in lines}, seeds or usual_seeds
    for seed in range(seeds):
        options = options_of_lines(load, folder, budget, seed)
        for line in lines:
            runs[LINES[line]].append(run(load, folder, epochs, seed, **options[line]))
    first = runs[LINES[lines[0]]]

    print(f"\n{corpus}, {budget} tokens, {epochs} epochs, seeds 0 to {seeds - 1}; mean (s.d.):\n")
    print(f"| Batches | Steps | Seconds | Speed-up | {' | '.join(metrics)} |\n|---{'|---:' * (3 + len(metrics))}|")
    for name, results in runs.items():
        steps, seconds = (statistics.mean(result[key] for result in results) for key in ("steps", "seconds"))
        speed_up = statistics.mean(result["seconds"] for result in first) / seconds
        scores = [[factor * result[f"test/{metric}"] for result in results] for metric, factor in metrics.items()]
        cells = " | ".join(f"{np.mean(values):.2f} ({np.std(values, ddof=1):.2f})" for values in scores)
        print(f"| {name} | {steps:.0f} | {seconds:.1f} | {speed_up:.2f} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--corpora", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--only", nargs="+", choices=LINES, default=list(LINES), help="speed-ups are over the first")
    parser.add_argument("--seeds", type=int, help="at least 2")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    logging.disable(logging.INFO)
    torch.set_num_threads(options.threads)
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU, {options.threads} thread(s)")
    for corpus in options.corpora:
        compare(corpus, options.data / "corpora", options.only, options.seeds)


if __name__ == "__main__":
    main()
