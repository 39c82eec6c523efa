"""Validation loss at equal steps, and time to the same loss, beside random batches.

    python -m benchmarks.quality                                  # small models, many seeds
    python -m benchmarks.quality --size default --corpora e2e     # the model, vocabulary and budget of ltb-train

All lines of a seed share the split and the first weights, and on a CPU take steps in turn. Random batches also run for
half the epochs, with a schedule of their own. The two runs give their loss as a line in the logarithm of the steps, and
so the time in which they reach any other line's loss.
"""

import argparse
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch

from benchmarks.side_by_side import (
    MAX_GRAD_NORM,
    add_device_option,
    clock,
    least_setting,
    quiet_on_one_thread,
    train_all,
)
from benchmarks.training import RandomBatches
from lightning_text_buckets import ClassificationDataModule, MaxTokens, Packed, Seq2SeqDataModule, WordVocab
from lightning_text_buckets.batching import Planner
from lightning_text_buckets.models import TransformerClassifier, TransformerSeq2Seq

RANKS = 4
SMALL_MODEL = {"width": 32, "heads": 2, "dropout": 0.0, "lr": 0.01}
SMALL_BUDGET = 1024


def e2e(folder, **options):
    return Seq2SeqDataModule(folder / "e2e/devset.csv", source="mr", target="ref", val_fraction=0.15, **options)


def ntrex(folder, **options):
    files = {"source": folder / "ntrex/newstest2019-src.eng.txt", "target": folder / "ntrex/newstest2019-ref.fra.txt"}
    return Seq2SeqDataModule(files, val_fraction=0.15, **options)


def scitldr(folder, **options):
    return Seq2SeqDataModule(folder / "scitldr/train.jsonl", val_fraction=0.15, **options)


def sms_spam(folder, **options):
    return ClassificationDataModule(folder / "sms_spam/SMSSpamCollection", text=1, label=0, val_fraction=0.3, **options)


translator = partial(TransformerSeq2Seq.from_data, text_metrics=[])
# For each corpus: how to load it, its model, the small size's vocabulary, and its epochs and seeds.
CORPORA = {
    "e2e": (e2e, translator, 400, 2, 6),
    "ntrex": (ntrex, translator, 1000, 4, 6),
    "scitldr": (scitldr, translator, 1000, 2, 6),
    "sms_spam": (sms_spam, TransformerClassifier.from_data, 2000, 2, 12),
}


@dataclass(frozen=True)
class StepsOfRanks:
    """Joins the batches that the ranks get for a step into one, which has the same gradient."""

    max_tokens: int
    by_chance: bool = False  # in place of by cost

    def group(self, lengths, rng):
        return [np.concatenate([batch.rows for batch in step]) for step in self._steps(lengths, rng)]

    def efficiency(self, lengths):
        steps = self._steps(lengths, np.random.default_rng(0))
        return lengths.sum() / RANKS / sum(max(batch.size * sum(batch.widths) for batch in step) for step in steps)

    def _steps(self, lengths, rng):
        plan = Planner(lengths, MaxTokens(self.max_tokens), world_size=RANKS, seed=int(rng.integers(2**31))).plan(0)
        places = (rng.permutation if self.by_chance else np.arange)(plan.steps * RANKS).reshape(-1, RANKS)
        return [[plan.batch(*divmod(place, RANKS)) for place in step] for step in places.tolist()]


LINES = {
    "tight": ('`Packed(width="tight")`', partial(Packed, width="tight")),
    "max_tokens": ("`MaxTokens`", MaxTokens),
    "packed": ("`Packed`", Packed),
    "ranks": (f"`MaxTokens` on {RANKS} ranks", StepsOfRanks),
    "ranks_by_chance": (f"`MaxTokens` on {RANKS} ranks, dealt by chance", partial(StepsOfRanks, by_chance=True)),
}


def policies_of_equal_steps(load, budget, lines, seed):
    """`budget` is that of the tight line. Every other gets the least that adds no step."""
    data = load(batching=Packed(budget, width="tight"))
    steps, budget = len(data.train_dataloader()), data.batching.max_tokens
    lengths = data._pipeline.prepare("train")[0].epoch_rows.longest

    def of_equal_steps(make):
        budgets = range(int(lengths.max()), 2 * budget)
        return make(least_setting(lambda each: Planner(lengths, make(each), seed=seed).steps, budgets, steps))

    policies = {"random": RandomBatches(steps)}
    for line in lines:
        policies[line] = data.batching if line == "tight" else of_equal_steps(LINES[line][1])
        if line.startswith("ranks"):
            print(f"{line}: step efficiency {policies[line].efficiency(lengths):.3f}")
    return policies


def train(load, new_model, device, epochs, policy, seed, after_step):
    """The steps, the time of `fit`, and the validation loss."""
    data = load(batching=policy, eval_batching=MaxTokens(4096))
    data.setup("fit")
    torch.manual_seed(seed)
    model = new_model(data)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    turns = pl.callbacks.LambdaCallback(on_train_batch_end=after_step)
    trainer = pl.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=epochs,
        gradient_clip_val=MAX_GRAD_NORM,
        limit_val_batches=0,
        callbacks=turns,
        **quiet,
    )
    began = clock(device)
    trainer.fit(model, data)
    seconds = clock(device) - began
    (scores,) = pl.Trainer(accelerator=device, devices=1, **quiet).validate(model, data, verbose=False)
    return trainer.global_step, seconds, scores["val/loss"]


def run_seed(corpus, options, seed):
    load, new_model, vocabulary, epochs, _ = CORPORA[corpus]
    load, budget, epochs = partial(load, options.data / "corpora", seed=seed), None, options.epochs or epochs
    if options.size == "small":
        load, budget = partial(load, tokenizer=WordVocab(lowercase=True, max_size=vocabulary)), SMALL_BUDGET
        new_model = partial(new_model, **SMALL_MODEL)
    policies = policies_of_equal_steps(load, budget, options.lines, seed)
    run = partial(train, load, new_model, options.device)
    sides = {line: partial(run, epochs, policy) for line, policy in policies.items()}
    if options.device == "cuda" and not seed:  # or the first line would pay for loading the kernels
        train_all([partial(run, 1, policy) for policy in policies.values()], seed, in_turns=False)
    results = dict(zip(sides, train_all(list(sides.values()), seed, options.device == "cpu"), strict=True))
    (results["half"],) = train_all([partial(run, epochs // 2, policies["random"])], seed, in_turns=False)
    print(f"{corpus}, seed {seed}:", {line: np.round(each, 4).tolist() for line, each in results.items()}, flush=True)
    return results


def print_table(runs):
    steps, seconds, losses = ({line: np.array([run[line][at] for run in runs]) for line in runs[0]} for at in range(3))
    gain_of_doubling = (losses["half"] - losses["random"]).mean()
    print(f"\nRandom batches: loss {losses['random'].mean():.3f}, and {gain_of_doubling:+.3f} at half the steps.\n")
    print("| Batches | Steps | Loss − random's (standard error) | Time ÷ random's | Time to the same loss ÷ random's |")
    print("|---|---:|---:|---:|---:|")
    for line in (line for line in losses if line in LINES):
        gaps, share = losses[line] - losses["random"], seconds[line].sum() / seconds["random"].sum()
        error = gaps.std(ddof=1) / np.sqrt(len(gaps)) if len(gaps) > 1 else np.nan
        to_same_loss = f"{share * 2 ** (gaps.mean() / gain_of_doubling):.2f}" if gain_of_doubling > 0 else ""
        # A joined batch is padded as no rank's is.
        times = "|" if line.startswith("ranks") else f"{share:.2f} | {to_same_loss}"
        print(
            f"| {LINES[line][0]} | {steps[line].mean():.0f} | {gaps.mean():+.3f} ({error:.3f}) | {times} |", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--corpora", nargs="+", choices=CORPORA, default=list(CORPORA))
    parser.add_argument("--lines", nargs="+", choices=LINES, default=["tight", "max_tokens"])
    parser.add_argument("--size", choices=["small", "default"], default="small")
    parser.add_argument("--epochs", type=int, choices=range(2, 101, 2), metavar="EVEN")
    parser.add_argument("--seeds", type=int)
    add_device_option(parser)
    options = parser.parse_args()

    quiet_on_one_thread()
    for corpus in options.corpora:
        print_table([run_seed(corpus, options, seed) for seed in range(options.seeds or CORPORA[corpus][-1])])


if __name__ == "__main__":
    main()
