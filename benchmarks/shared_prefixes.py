"""Times `Packed(share_prefixes=True)` beside TRL's `SFTTrainer`, on the same rows in each step.

    python -m benchmarks.shared_prefixes [--data ../shared] [--layers 30] [--steps 20] [--only xquad] [--float32]
    python -m benchmarks.shared_prefixes --device cuda --layers 30 --budget 16384 --steps 12

The network has SmolLM2-135M's architecture, with random weights, and the rows have its template and tokenizer. With
fewer than its 30 layers, ids are folded into a vocabulary that is as much smaller, so that the layers, the output
layer and the optimizer keep their shares of the work.

TRL gets the ids and labels of each of our steps, with no gradient checkpointing. Each of its layouts is first tried on
some of the rows, in accumulated parts of several sizes, and the fastest is timed. Its padded parts hold a step's rows
sorted by length. On a CPU the sides take a step each in turn, and on a GPU they run one after the other. The first
step, which has our packing check, is not timed.
"""

import argparse
import csv
import json
import tempfile
import time
from functools import partial
from itertools import chain, islice, pairwise, repeat
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
import trl

from benchmarks import side_by_side
from lightning_text_buckets import CausalLMDataModule, Packed, TokenIds
from lightning_text_buckets.loading.batch import IGNORED_LABEL, count_tokens
from lightning_text_buckets.models import HuggingFaceModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 5e-5
# A layout, and about how many tokens each accumulated part of a step has.
SETTINGS = {
    "cpu": [*(("padded", size) for size in (4096, 1024, 512, 256)), ("padding_free", 512), ("packing", 1024)],
    "cuda": [*(("padded", size) for size in (32768, 16384, 8192)), ("padding_free", 8192), ("packing", 8192)],
}
TRIAL_TOKENS = {"cpu": 4096, "cuda": 65536}


def chat(user, answer, system=None):
    turns = {"system": system, "user": user, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items() if text]}


def banking77(folder, *, lists_classes):
    with (folder / "banking77" / "train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    system = "Name the customer's intent, which is one of: " + ", ".join(sorted({row["category"] for row in rows}))
    return [chat(row["text"], row["category"], system if lists_classes else None) for row in rows]


def xquad(folder):
    articles = json.loads((folder / "xquad" / "xquad.en.json").read_text(encoding="utf-8"))["data"]
    return [
        chat(f"{passage['context']}\n\n{asked['question']}", asked["answers"][0]["text"])
        for article in articles
        for passage in article["paragraphs"]
        for asked in passage["qas"]
    ]


def gsm8k(folder):
    problems = map(json.loads, (folder / "gsm8k" / "test.jsonl").read_text(encoding="utf-8").splitlines())
    return [{"prompt": each["question"] + "\n", "completion": each["answer"]} for each in problems]


CORPORA = {
    "banking77_classes": partial(banking77, lists_classes=True),
    "xquad": xquad,
    "banking77": partial(banking77, lists_classes=False),
    "gsm8k": gsm8k,  # with no template, so that next to nothing is shared
}


class Job:
    def __init__(self, rows, options, cache):
        self.options, self.cache = options, cache
        self.config = config = transformers.AutoConfig.from_pretrained(MODEL)
        config.vocab_size = config.vocab_size * options.layers // config.num_hidden_layers
        config.num_hidden_layers = options.layers
        columns = {name: name for name in rows[0]}
        data = CausalLMDataModule(rows, **columns, tokenizer=MODEL, cache_dir=cache)
        self.rows = [None] * len(rows)
        for batch in data.train_dataloader():
            ids = batch["input_ids"] % config.vocab_size
            labels = ids.masked_fill(batch["labels"] == IGNORED_LABEL, IGNORED_LABEL)
            for at, (row, length) in enumerate(zip(batch.indices, batch.lengths["text"], strict=False)):
                self.rows[row] = {"input_ids": ids[at, :length].tolist(), "labels": labels[at, :length].tolist()}

    def load(self, share):
        policy = Packed(self.options.budget, width=self.options.width or "auto", share_prefixes=share)
        tokenizer = TokenIds(self.config.vocab_size, pad_id=self.config.pad_token_id)
        return CausalLMDataModule(
            self.rows, text="input_ids", tokenizer=tokenizer, batching=policy, cache_dir=self.cache
        )

    def steps(self, share):
        """The rows of each step that is trained."""
        batches = islice(chain.from_iterable(repeat(self.load(share).train_dataloader())), self.options.steps + 1)
        return [[self.rows[row] for row in batch.indices] for batch in batches]

    def new_network(self):
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(self.config, dtype=torch.float32)

    def ours(self, share, after_step):
        def stop_in_time(trainer, *_):
            trainer.should_stop = trainer.global_step > self.options.steps
            after_step()

        model = HuggingFaceModel.from_data(data := self.load(share), self.new_network(), lr=LEARNING_RATE)
        precision = "32-true" if self.options.float32 else "bf16-mixed"
        epochs = -(-(self.options.steps + 1) // len(data.train_dataloader()))
        side_by_side.fit(model, data, stop_in_time, epochs=epochs, precision=precision, device=self.options.device)

    def theirs(self, steps, setting, after_step):
        layout, part_tokens = setting
        if layout == "packing":
            width = max(len(row["input_ids"]) for row in self.rows)
            steps = [trl.pack_dataset(datasets.Dataset.from_list(rows), width).to_list() for rows in steps]
        parts = min(max(tokens_in(steps[-1:]) // part_tokens, 1), *map(len, steps))
        steps = [sorted(rows, key=lambda row: len(row["input_ids"])) for rows in steps]
        batches = [part.tolist() for rows in steps for part in np.array_split(np.array(rows), parts)]

        class OnTheseSteps(trl.SFTTrainer):
            def get_train_dataloader(self):
                loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=self.data_collator)
                return self.accelerator.prepare(loader)

        def new_trainer(**shared):
            arguments = trl.SFTConfig(
                bf16=not self.options.float32,
                gradient_accumulation_steps=parts,
                gradient_checkpointing=False,
                pad_to_multiple_of=None,
                padding_free=layout == "padding_free",
                max_length=None,
                **shared,
            )
            dataset, tokenizer = (
                datasets.Dataset.from_list(self.rows[:1]),
                transformers.AutoTokenizer.from_pretrained(MODEL),
            )
            return OnTheseSteps(self.new_network(), arguments, train_dataset=dataset, processing_class=tokenizer)

        side_by_side.train(new_trainer, after_step, epochs=1, lr=LEARNING_RATE, seed=0, device=self.options.device)


def tokens_in(steps):
    return sum(len(row["input_ids"]) for rows in steps for row in rows)


def median_speed(steps, seconds):
    return np.median([tokens_in([rows]) / each for rows, each in zip(steps, seconds, strict=True)])


def timed(train, seed, end_turn):
    """The seconds of each step but the first."""
    stamps = []

    def after_step(*_, **__):
        stamps.append(time.thread_time())
        end_turn()

    train(after_step)
    return [end - start for start, end in pairwise(stamps)]


def timed_on_gpu(train, seed, end_turn):
    """The GPU notes the times itself, so that the host may run ahead of it as in any training."""
    stamps = []

    def after_step(*_, **__):
        stamps.append(torch.cuda.Event(enable_timing=True))
        stamps[-1].record()

    train(after_step)
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(stamps)]


def seconds_of(job, *sides):
    is_cpu = job.options.device == "cpu"
    timers = [partial(timed if is_cpu else timed_on_gpu, side) for side in sides]
    return side_by_side.train_all(timers, 0, in_turns=is_cpu)


def best_setting(job, rows):
    """Each is timed on the same part of a step, after a pass over those rows, or their ends, has warmed it up."""
    device = job.options.device
    rows = rows[: max(len(rows) * TRIAL_TOKENS[device] // tokens_in([rows]), 1)]
    ends, seconds = [{key: values[-4:] for key, values in row.items()} for row in rows], {}
    for setting in SETTINGS[device]:
        warm_up = rows if setting[0] == "packing" or device == "cuda" else ends
        ((seconds[setting],),) = seconds_of(job, partial(job.theirs, [warm_up, rows], setting))
        print(f"  TRL, {describe(setting)}: {seconds[setting]:.2f} s", flush=True)
    return min(seconds, key=seconds.get)


def describe(setting):
    return f"{setting[0]}, in parts of {setting[1]:,} tokens"


def measure(name, job):
    """A line of the table. Plain `Packed` has other rows in a step, so it is compared by the token."""
    counts = [(int(batch.lengths["text"].sum()), *count_tokens(batch)) for batch in job.load(True).train_dataloader()]
    of_rows, _, computed = np.sum(counts, axis=0)
    steps = job.steps(True)
    print(f"{name}: {np.mean([len(rows) for rows in steps]):.0f} rows in a step", flush=True)
    if name == "gsm8k":
        peer, side, peer_steps = "plain `Packed`", partial(job.ours, False), job.steps(False)
    else:
        chosen = job.options.setting
        setting = best_setting(job, steps[0]) if chosen is None else SETTINGS[job.options.device][chosen]
        peer, side, peer_steps = f"TRL, {describe(setting)}", partial(job.theirs, steps, setting), steps
    ours, theirs = seconds_of(job, partial(job.ours, True), side)
    print(f"  seconds of each step: {np.round(ours, 2)} and {np.round(theirs, 2)}", flush=True)
    speeds = tokens_in(steps[1:]) / sum(ours), tokens_in(peer_steps[1:]) / sum(theirs)
    if name == "gsm8k":  # both sides have packing checks, which in a few steps would decide the ratio
        speeds = median_speed(steps[1:], ours), median_speed(peer_steps[1:], theirs)
    saving, ratio = of_rows / computed, speeds[0] / speeds[1]
    return f"| {name} | {saving:.2f} | {speeds[0]:,.0f} | {peer} | {speeds[1]:,.0f} | {ratio:.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--layers", type=int, default=2, help="30 is the whole model")
    parser.add_argument("--steps", type=int, default=4, help="how many are timed")
    parser.add_argument("--budget", type=int, default=2048, help="max_tokens")
    parser.add_argument("--width", type=int, help='by default "auto"')
    parser.add_argument("--setting", type=int, help="TRL's, by its index in SETTINGS, in place of trying each")
    parser.add_argument("--float32", action="store_true", help="on both sides, for a CPU that is slow in bfloat16")
    parser.add_argument("--only", nargs="+", choices=CORPORA, default=list(CORPORA))
    side_by_side.add_device_option(parser)
    options = parser.parse_args()

    side_by_side.quiet_on_one_thread()
    with tempfile.TemporaryDirectory() as cache:
        lines = [measure(name, Job(CORPORA[name](options.data / "corpora"), options, cache)) for name in options.only]
    hardware = "of CPU time on one thread" if options.device == "cpu" else f"on an {torch.cuda.get_device_name()}"
    print(f"\nTokens of all rows in a second {hardware}, with {options.layers} layers:\n")
    print("| Rows | Tokens of all rows ÷ tokens computed | Ours | Peer | The peer's | Speed ÷ the peer's |")
    print("|---|---:|---:|---|---:|---:|", *lines, sep="\n")


if __name__ == "__main__":
    main()
