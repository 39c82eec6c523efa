"""Fine-tunes a pretrained encoder on banking77, with `HuggingFaceModel` and with transformers' `Trainer`.

    python -m benchmarks.finetuning [--data ../shared] [--seeds 1] [--only max_tokens group_by_length]

Both sides train for one epoch on the 3,080 rows of the test file, from the same weights and with the same optimizer.
Our budget is the least that gives as many steps as the Trainer's batch size. The same code then scores every network,
on every tenth row of the training file, which none has seen.
"""

import argparse
import csv
import tempfile
from functools import partial
from pathlib import Path

import datasets
import torch
import transformers
from torch.nn import functional as F

from benchmarks import side_by_side
from lightning_text_buckets import ClassificationDataModule, MaxTokens
from lightning_text_buckets.models import HuggingFaceModel

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LEARNING_RATE = 2e-4


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class Job:
    def __init__(self, folder, batch_size, cache):
        self.rows, self.batch_size, self.cache = read(folder / "test.csv"), batch_size, cache
        self.held_out = sorted(read(folder / "train.csv")[::10], key=lambda row: len(row["text"]))
        self.classes = sorted({row["category"] for row in self.rows})
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def labels(self, rows):
        return [self.classes.index(row["category"]) for row in rows]

    def new_network(self, seed):
        torch.manual_seed(seed)  # for the new head
        return transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(self.classes))

    def ours(self, seed, after_step):
        def load(budget):
            options = {"classes": self.classes, "seed": seed, "cache_dir": self.cache}
            return ClassificationDataModule(
                self.rows, label="category", tokenizer=MODEL, batching=MaxTokens(budget), **options
            )

        steps = -(-len(self.rows) // self.batch_size)
        data = load(side_by_side.least_setting(lambda at: len(load(at).train_dataloader()), range(128, 8192), steps))
        model = HuggingFaceModel.from_data(data, MODEL, lr=LEARNING_RATE, weight_decay=0.0)
        model.net.load_state_dict(self.new_network(seed).state_dict())
        return side_by_side.fit(model, data, after_step, epochs=1)

    def theirs(self, seed, after_step, **setting):
        encoded = self.tokenizer([row["text"] for row in self.rows])
        dataset = datasets.Dataset.from_dict({**encoded, "labels": self.labels(self.rows)})

        def new_trainer(**shared):
            arguments = transformers.TrainingArguments(per_device_train_batch_size=self.batch_size, **shared, **setting)
            return transformers.Trainer(
                self.new_network(seed), arguments, train_dataset=dataset, processing_class=self.tokenizer
            )

        return side_by_side.train(new_trainer, after_step, epochs=1, lr=LEARNING_RATE, seed=seed)

    def score(self, net):
        texts, labels = [row["text"] for row in self.held_out], torch.tensor(self.labels(self.held_out))
        batches = (
            self.tokenizer(texts[at : at + 32], padding=True, return_tensors="pt") for at in range(0, len(texts), 32)
        )
        logits = torch.cat([net(**batch).logits for batch in batches])
        accuracy = (logits.argmax(1) == labels).double().mean().item()
        return {"Loss": F.cross_entropy(logits, labels).item(), "Accuracy": 100 * accuracy}


SIDES = {
    "max_tokens": Job.ours,
    "group_by_length": partial(Job.theirs, train_sampling_strategy="group_by_length"),
    "default": Job.theirs,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=SIDES, default=list(SIDES))
    options = parser.parse_args()

    side_by_side.quiet_on_one_thread()
    with tempfile.TemporaryDirectory() as cache:
        job = Job(options.data / "corpora" / "banking77", options.batch_size, cache)
        sides = {name: partial(SIDES[name], job) for name in options.only}
        side_by_side.compare(sides, job.score, options.seeds, in_turns=True)


if __name__ == "__main__":
    main()
