"""Trains a small decoder on gsm8k, with `HuggingFaceModel` and with TRL's `SFTTrainer`.

    python -m benchmarks.decoder [--data ../shared] [--seeds 3] [--whole-rows] [--only packed trl_default]

Every side starts from the same weights, and has the same optimizer, schedule and rows. Each batch size, budget and
width is the least that gives no more steps than TRL's default of 8 rows does. The same code then scores every
network in float32, one held-out row at a time.

The vocabulary is small, so that the output layer has about the share of the weights that it has in SmolLM2-135M.
On a CPU, TRL runs that layer on every place, and we run it only where there is a label. `--whole-rows` gives every
token a label, which takes that advantage away.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import datasets
import tokenizers
import torch
import transformers
import trl
from torch.nn import functional as F

from benchmarks import side_by_side
from lightning_text_buckets import CausalLMDataModule, MaxTokens, Packed
from lightning_text_buckets.models import HuggingFaceModel

BATCH_SIZE = 8
SEQUENCES = 3  # in a packed batch; a fourth would leave each too narrow for the longest row
HELD_OUT_ROWS = 119
LEARNING_RATE = 2e-3
VOCAB_SIZE = 2048
SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 2}
END = "<|end|>"


def new_tokenizer(texts):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, VOCAB_SIZE, special_tokens=[END], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, pad_token=END)


class Job:
    def __init__(self, path, folder, *, whole_rows, bf16):
        problems = map(json.loads, path.read_text(encoding="utf-8").splitlines())
        rows = [{"prompt": each["question"] + "\n", "completion": each["answer"]} for each in problems]
        self.tokenizer = new_tokenizer(row["prompt"] + row["completion"] for row in rows[HELD_OUT_ROWS:])
        if whole_rows:
            rows = [{"text": row["prompt"] + row["completion"]} for row in rows]
        self.held_out, self.rows = rows[:HELD_OUT_ROWS], rows[HELD_OUT_ROWS:]
        self.columns, self.folder, self.bf16 = {name: name for name in rows[0]}, folder, bf16
        self.steps = -(-len(self.rows) // BATCH_SIZE)
        self.ids = [self.ids_of(row) for row in self.rows]

    def ids_of(self, row):
        return self.tokenizer.encode("".join(row.values()) + END)

    def save_new_network(self, seed):
        torch.manual_seed(seed)
        special = {"bos_token_id": None, "eos_token_id": self.tokenizer.eos_token_id}
        config = transformers.LlamaConfig(vocab_size=VOCAB_SIZE, tie_word_embeddings=True, **special, **SHAPE)
        transformers.LlamaForCausalLM(config).save_pretrained(name := tempfile.mkdtemp(dir=self.folder))
        self.tokenizer.save_pretrained(name)
        return name

    def widths(self):
        return range(max(map(len, self.ids)), 8192)

    def ours(self, seed, after_step, policy):
        """`policy` makes a batching policy from a number of tokens."""
        name = self.save_new_network(seed)

        def load(tokens):
            options = {"tokenizer": name, "seed": seed, "cache_dir": self.folder / "cache"}
            return CausalLMDataModule(self.rows, **self.columns, batching=policy(tokens), **options)

        data = load(side_by_side.least_setting(lambda at: len(load(at).train_dataloader()), self.widths(), self.steps))
        model = HuggingFaceModel.from_data(data, name, lr=LEARNING_RATE, weight_decay=0.0)
        return side_by_side.fit(model, data, after_step, epochs=1, precision="bf16-mixed" if self.bf16 else "32-true")

    def theirs(self, seed, after_step, sequences=None, **setting):
        """With `sequences`, TRL packs the rows, and takes that many sequences in a step."""
        net = transformers.AutoModelForCausalLM.from_pretrained(self.save_new_network(seed), dtype="float32")
        if sequences:
            ids = datasets.Dataset.from_dict({"input_ids": self.ids})
            width = side_by_side.least_setting(
                lambda width: len(trl.pack_dataset(ids, width)) / sequences, self.widths(), self.steps
            )
            setting |= {"packing": True, "max_length": width, "per_device_train_batch_size": sequences}

        def new_trainer(**shared):
            dataset, arguments = (
                datasets.Dataset.from_list(self.rows),
                trl.SFTConfig(bf16=self.bf16, **shared, **setting),
            )
            return trl.SFTTrainer(net, arguments, train_dataset=dataset, processing_class=self.tokenizer)

        return side_by_side.train(new_trainer, after_step, epochs=1, lr=LEARNING_RATE, seed=seed)

    def score(self, net):
        losses = []
        for row in self.held_out:
            ids, first = torch.tensor(self.ids_of(row)), max(len(self.tokenizer.encode(row.get("prompt", ""))), 1)
            logits = net(input_ids=ids[None]).logits[0]
            losses.append(F.cross_entropy(logits[first - 1 : -1], ids[first:], reduction="none"))
        return {"Validation loss": torch.cat(losses).mean().item()}


def packed(width):
    return Packed(SEQUENCES * width, width=width)


TUNED = {"gradient_checkpointing": False, "pad_to_multiple_of": None}
SIDES = {
    "packed": partial(Job.ours, policy=packed),
    "packed_flat": partial(Job.ours, policy=partial(Packed, width=None)),
    "max_tokens": partial(Job.ours, policy=MaxTokens),
    "trl_default": Job.theirs,
    "trl_random": partial(Job.theirs, **TUNED),
    "trl_group_by_length": partial(Job.theirs, train_sampling_strategy="group_by_length", **TUNED),
    "trl_padding_free": partial(Job.theirs, padding_free=True, max_length=None, **TUNED),
    "trl_packing": partial(Job.theirs, sequences=SEQUENCES, **TUNED),
}
MAIN_SIDES = ["packed", "max_tokens", "trl_packing", "trl_group_by_length", "trl_default"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--whole-rows", action="store_true", help="learn the questions as well as the answers")
    parser.add_argument("--float32", action="store_true", help="on both sides, for a CPU that is slow in bfloat16")
    parser.add_argument("--in-turns", action="store_true", help="alternate by the step, which steadies the ratios")
    parser.add_argument("--only", nargs="+", choices=SIDES, default=MAIN_SIDES)
    options = parser.parse_args()

    side_by_side.quiet_on_one_thread()
    with tempfile.TemporaryDirectory() as folder:
        path = options.data / "corpora" / "gsm8k" / "test.jsonl"
        job = Job(path, Path(folder), whole_rows=options.whole_rows, bf16=not options.float32)
        lengths = list(map(len, job.ids))
        print(f"{len(lengths)} rows of {sum(lengths)} tokens, and at most {max(lengths)}; TRL {trl.__version__}")
        sides = {name: partial(SIDES[name], job) for name in options.only}
        side_by_side.compare(sides, job.score, options.seeds, in_turns=options.in_turns)


if __name__ == "__main__":
    main()
