"""How near each learning-rate finder comes to the best rate of a grid of full runs.

python -m benchmarks.lr_finder [--data ../shared] [--results FILE] [--tasks main|larger|held-out]

Every run and curve is kept in the results file, so the benchmark goes on where it was stopped. The default
rule was shaped on the main and the larger tasks, and only then run on the held-out ones.
"""

import argparse
import contextlib
import csv
import io
import json
import logging
import math
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
import torch_lr_finder
from matplotlib.figure import Figure
from pytorch_lightning.tuner import Tuner

from lightning_text_buckets import (
    CharVocab,
    ClassificationDataModule,
    LRFinder,
    MaxTokens,
    Seq2SeqDataModule,
    WordVocab,
)
from lightning_text_buckets.callbacks.curve import RULES
from lightning_text_buckets.cli.docstrings import docstrings
from lightning_text_buckets.models import TransformerClassifier, TransformerSeq2Seq

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@dataclass(frozen=True)
class Task:
    name: str
    data: Callable[..., Any]
    model: Callable[..., pl.LightningModule]
    epochs: int
    metric: str
    seeds: tuple[int, ...] = (0,)

    def build(self, seed: int, lr: float = 1e-3, **data_options: Any) -> tuple[Any, Any]:
        data = self.data(seed=seed, **data_options)
        pl.seed_everything(seed, verbose=False)
        return self.model(data, lr=lr), data

    def trainer(self, **options: Any) -> pl.Trainer:
        return pl.Trainer(**{"accelerator": "cpu", "max_epochs": self.epochs, **QUIET, **options})

    def merit(self, score: float) -> float:
        """The score, turned so that more is better."""
        return -math.inf if math.isnan(score) else -score if self.metric == "loss" else score


def tasks(corpora: Path) -> dict[str, list[Task]]:
    banking = partial(
        ClassificationDataModule,
        train=corpora / "banking77/train.csv",
        test=corpora / "banking77/test.csv",
        label="category",
        batching=MaxTokens(2048),
    )
    emotions = partial(
        ClassificationDataModule,
        train=corpora / "goemotions/train.tsv",
        test=corpora / "goemotions/test.tsv",
        text=0,
        label=1,
        task="multilabel",
        tokenizer=WordVocab(max_size=4000, lowercase=True),
        batching=MaxTokens(2048),
    )
    # The test set of e2e has restaurants that the development set never names, and they would decide its loss.
    with (corpora / "e2e/devset.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    tested = set(sorted({row["mr"] for row in rows})[::10])
    e2e = partial(
        Seq2SeqDataModule,
        train=[row for row in rows if row["mr"] not in tested],
        test=[row for row in rows if row["mr"] in tested],
        source="mr",
        target="ref",
        batching=MaxTokens(1024),
    )
    python = {"train": docstrings(held_out=False), "test": docstrings(held_out=True)}
    packages = partial(ClassificationDataModule, **python, max_length=256)
    names = partial(Seq2SeqDataModule, **python, source="text", target="name", max_length=64, batching=MaxTokens(1024))
    messages = (corpora / "sms_spam/SMSSpamCollection").read_text(encoding="utf-8").strip().split("\n")
    spam = [dict(zip(("label", "text"), line.split("\t", 1), strict=True)) for line in messages]
    sms = partial(ClassificationDataModule, spam[1000:], test=spam[:1000], tokenizer=CharVocab(), max_length=160)

    classifier = TransformerClassifier.from_data
    seq2seq = partial(TransformerSeq2Seq.from_data, text_metrics=[])  # decoding would take longer than training
    small_classifier, small_seq2seq = (partial(model, width=64, heads=2, layers=1) for model in (classifier, seq2seq))
    return {
        "main": [
            Task("banking77", banking, small_classifier, 4, "accuracy", (0, 1, 2)),
            Task("goemotions", emotions, partial(small_classifier, dropout=0.0), 2, "micro_f1", (0, 1, 2)),
            Task("e2e", e2e, small_seq2seq, 2, "loss", (0, 1, 2)),
        ],
        "larger": [
            Task("docstrings", packages, classifier, 4, "accuracy"),
            Task("banking77, width 128", partial(banking, batching=MaxTokens(4096)), classifier, 6, "accuracy"),
            Task("e2e, width 128, 2 layers", e2e, seq2seq, 2, "loss"),
        ],
        "held-out": [
            Task("docstring names", names, small_seq2seq, 4, "loss"),
            Task("sms_spam, characters", sms, small_classifier, 2, "accuracy"),
            Task("banking77, 4 layers", banking, partial(small_classifier, layers=4), 3, "accuracy"),
        ],
    }


class Results:
    """Measures each thing once, and keeps it in a file with its CPU time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._known = json.loads(path.read_text()) if path.exists() else {}

    def __call__(self, measure: Callable[..., Any], task: Task, *arguments: Any) -> dict[str, Any]:
        key = " ".join(map(str, [measure.__name__, task.name, *arguments]))
        if key not in self._known:
            start = time.process_time()
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                value = measure(task, *arguments)
            self._known[key] = {"value": value, "seconds": time.process_time() - start}
            self._path.write_text(json.dumps(self._known))
        return self._known[key]


def full_run(task: Task, seed: int, lr: float) -> float:
    model, data = task.build(seed, lr)
    trainer = task.trainer()
    trainer.fit(model, data)
    return trainer.test(model, data, verbose=False)[0][f"test/{task.metric}"]


def grid(results: Results, task: Task) -> dict[float, list[float]]:
    """Each seed's score at rates half a decade apart, widened until the best mean has a worse one on each side."""
    exponents = [-2.5, -2.0]
    while True:
        rates = [float(f"{10**exponent:.3g}") for exponent in exponents]
        scores = {lr: [results(full_run, task, seed, lr)["value"] for seed in task.seeds] for lr in rates}
        best = best_rate(task, scores)
        if best == rates[0]:
            exponents.insert(0, exponents[0] - 0.5)
        elif best == rates[-1]:
            exponents.append(exponents[-1] + 0.5)
        else:
            return scores


def best_rate(task: Task, scores: dict[float, list[float]]) -> float:
    return max(scores, key=lambda lr: task.merit(statistics.mean(scores[lr])))


class OneStep(pl.Callback):
    """Ends the run after its sweep. With ``max_steps`` the sweep would shrink to fit."""

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        trainer.should_stop = True


def our_curve(task: Task, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        task.trainer(callbacks=[LRFinder(dirpath=folder), OneStep()]).fit(*task.build(seed))
        return json.loads(Path(folder, "lr_finder.json").read_text())


def lightning_tuner(task: Task, seed: int) -> float | None:
    with tempfile.TemporaryDirectory() as folder:
        model, data = task.build(seed)
        found = Tuner(task.trainer(default_root_dir=folder)).lr_find(model, datamodule=data, update_attr=False)
    return found and found.suggestion()


class MeanLoss(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any) -> torch.Tensor:
        return self.model.summed_loss(batch) / batch.num_targets


def pytorch_lr_finder(task: Task, seed: int) -> float:
    model, data = task.build(seed, transform=lambda batch: (batch, batch["labels"]))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-7, weight_decay=model.hparams.weight_decay)
    finder = torch_lr_finder.LRFinder(MeanLoss(model), optimizer, lambda loss, _: loss)
    finder.range_test(data.train_dataloader())
    return float(finder.plot(ax=Figure().add_subplot())[1])


def suggestion(results: Results, finder: str, task: Task, seed: int) -> tuple[float, float]:
    """A finder's rate, and the CPU seconds that it took."""
    found = results(PEERS.get(finder, our_curve), task, seed)
    rate = found["value"]
    if finder in RULES:
        rate = 10 ** RULES[finder](np.log10(rate["lr"]), np.array(rate["smoothed_loss"]))
    return float(f"{rate:.3g}"), found["seconds"]


PEERS = {"Lightning's Tuner": lightning_tuner, "pytorch-lr-finder": pytorch_lr_finder}


def print_task(results: Results, task: Task, finders: list[str]) -> None:
    scores = grid(results, task)
    best = best_rate(task, scores)
    reference = statistics.mean(scores[best])
    seconds = statistics.mean(results(full_run, task, seed, best)["seconds"] for seed in task.seeds)
    print(f"| {task.name} ({task.metric}) | best of grid | {best:.2g} | | {reference:.3f} | | | {seconds:.1f} |")
    for finder in finders:
        rates, times = zip(*(suggestion(results, finder, task, seed) for seed in task.seeds), strict=True)
        found = [results(full_run, task, *run)["value"] for run in zip(task.seeds, rates, strict=True)]
        gains = [(task.merit(a) - task.merit(b)) / b for a, b in zip(found, scores[best], strict=True)]
        cells = [
            f"LRFinder, {finder}" if finder in RULES else finder,
            ", ".join(f"{rate:.2g}" for rate in rates),
            f"{max(max(rate / best, best / rate) for rate in rates):,.1f}",
            f"{statistics.mean(found):.3f}",
            f"{statistics.mean(gains):+.1%}",
            f"{min(gains):+.1%}",
            f"{statistics.mean(times):.1f}",
        ]
        print(f"| | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--results", type=Path, default=Path(tempfile.gettempdir(), "lr_finder_results.json"))
    parser.add_argument("--tasks", choices=["main", "larger", "held-out"], default="main")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    results = Results(arguments.results)
    print("| Task | Finder | Rate, by seed | Worst factor | Test score | Gain, mean | Gain, worst seed | CPU seconds |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for task in tasks(arguments.data / "corpora")[arguments.tasks]:
        print_task(results, task, [*RULES, *PEERS] if arguments.tasks == "main" else ["valley"])


if __name__ == "__main__":
    main()
