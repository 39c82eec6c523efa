"""Fine-tunes MiniLM on pairs, with `EmbeddingDataModule` and with sentence-transformers' trainer.

    python -m benchmarks.embedding [--data ../shared] [--corpora xquad banking77] [--steps 6] [--seeds 1]

Both sides train for one epoch on `steps` × `batch-size` pairs, drawn at random, from the same weights and with the same
optimizer. The trainer uses `MultipleNegativesRankingLoss`, and its sampler without duplicates. sentence-transformers
then encodes held-out texts for both. xquad's are the questions of 8 articles, which search those articles' 40
passages. banking77's are texts of its test file, which search one other text of each class.

First, without dropout, the loss and the gradient of a step are compared on one rank and on two. xquad takes 8 GB.
"""

import argparse
import csv
import json
import random
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import datasets
import pytorch_lightning as pl
import sentence_transformers as st
import torch.distributed as dist
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from benchmarks import side_by_side
from lightning_text_buckets import EmbeddingDataModule, MaxTokens, Packed
from lightning_text_buckets.models import HuggingFaceModel

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_LENGTH = 256  # the model's own in sentence-transformers
LEARNING_RATE = 5e-5
SIDES = {"grouped": MaxTokens(), "packed": Packed(), "parts": MaxTokens(512), "trainer": None}


def xquad(folder):
    """The pairs to train on, and those to score."""
    articles = json.loads((folder / "xquad/xquad.en.json").read_bytes())["data"]
    pairs = [
        [(each["question"], passage["context"]) for passage in article["paragraphs"] for each in passage["qas"]]
        for article in articles
    ]
    return (
        [pair for at, own in enumerate(pairs) for pair in own if (at % 6 > 0) == trains] for trains in (True, False)
    )


def banking77(folder):
    def by_class(name):
        texts = defaultdict(list)
        with (folder / "banking77" / name).open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                texts[row["category"]].append(row["text"])
        return [random.Random(0).sample(own, len(own)) for own in texts.values()]

    train = [pair for own in by_class("train.csv") for pair in zip(own, own[1:] + own[:1], strict=True)]
    return train, [(text, own[0]) for own in by_class("test.csv") for text in own[1:11]]


CORPORA = {"xquad": xquad, "banking77": banking77}


def peer():
    return st.SentenceTransformer(MODEL, device="cpu")


class Job:
    def __init__(self, pairs, held_out, steps, batch_size, cache):
        self.pairs, self.held_out = pairs, held_out
        self.steps, self.batch_size, self.cache = steps, batch_size, cache
        self.scorer = peer()

    def rows(self, seed):
        drawn = random.Random(seed).sample(self.pairs, self.steps * self.batch_size)
        return [{"anchor": anchor, "positive": positive} for anchor, positive in drawn]

    def side(self, name, seed, after_step):
        if SIDES[name] is None:
            return side_by_side.train(self.new_trainer, after_step, epochs=1, lr=LEARNING_RATE, seed=seed)
        data = new_data(self.rows(seed), self.batch_size, SIDES[name], self.cache, seed)
        model = HuggingFaceModel.from_data(data, MODEL, lr=LEARNING_RATE, weight_decay=0.0)
        return side_by_side.fit(model, data, after_step, epochs=1)

    def new_trainer(self, **options):
        model, rows = peer(), datasets.Dataset.from_list(self.rows(options["seed"]))
        options |= {"per_device_train_batch_size": self.batch_size, "batch_sampler": "no_duplicates"}
        arguments = st.SentenceTransformerTrainingArguments(**options)
        return st.SentenceTransformerTrainer(model, arguments, rows, loss=MultipleNegativesRankingLoss(model))

    def score(self, net):
        encoder = net[0].auto_model if isinstance(net, st.SentenceTransformer) else net
        self.scorer[0].auto_model.load_state_dict(encoder.state_dict())
        queries, answers = zip(*self.held_out, strict=True)
        candidates = list(dict.fromkeys(answers))
        encode = partial(self.scorer.encode, convert_to_tensor=True, batch_size=16)
        scores = encode(list(queries)) @ encode(candidates).T
        right = scores[range(len(queries)), list(map(candidates.index, answers))]
        ranks = (scores >= right[:, None]).sum(1).float()
        return {"Recall at 1": (ranks == 1).float().mean().item(), "MRR": (1 / ranks).mean().item()}


def new_data(rows, batch_size, batching, cache, seed=0):
    options = {"max_length": MAX_LENGTH, "batching": batching, "cache_dir": cache, "seed": seed}
    return EmbeddingDataModule(rows, batch_size=batch_size, tokenizer=MODEL, **options)


class Differences(pl.Callback):
    """After our first backward pass, gives the peer the same rows, and prints how far its results are from ours."""

    def __init__(self, rows):
        self.rows = rows

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.eval()
        self.own = [self.rows[row] for row in batch.indices.tolist()]

    def on_before_backward(self, trainer, module, loss):
        self.loss = loss.item()

    def on_after_backward(self, trainer, module):
        model, ranks = peer().eval(), trainer.world_size
        features = [model.preprocess([row[side] for row in self.own]) for side in ("anchor", "positive")]
        loss = MultipleNegativesRankingLoss(model, gather_across_devices=ranks > 1)(features, None)
        loss.backward()
        theirs = {name: each.grad for name, each in model[0].auto_model.named_parameters() if each.grad is not None}
        for gradient in theirs.values() if ranks > 1 else ():  # as DDP would
            dist.all_reduce(gradient.div_(ranks))
        ours = dict(module.net.named_parameters())
        apart = max((ours[name].grad - gradient).abs().max().item() for name, gradient in theirs.items())
        largest = max(gradient.abs().max().item() for gradient in theirs.values())
        module.print(
            f"{ranks} rank(s): the loss of {loss:.4f} differs by {abs(loss.item() - self.loss):.1e}, and the gradient, "
            f"whose largest value is {largest:.2f}, by at most {apart:.1e}",
            flush=True,
        )


def compare_gradients(pairs, cache):
    """16 pairs with no text twice, since the peer does not mask copies, encoded in parts."""
    rows, seen = [], set()
    for anchor, positive in pairs:
        if len(rows) < 16 and not seen & {anchor, positive}:
            rows.append({"anchor": anchor, "positive": positive})
            seen |= {anchor, positive}
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    for ranks, strategy in (2, "ddp_fork"), (1, "auto"):  # a process that has run a backward pass cannot fork
        data = new_data(rows, len(rows) // ranks, SIDES["parts"], cache)
        trainer = pl.Trainer(
            accelerator="cpu", devices=ranks, strategy=strategy, max_steps=1, callbacks=Differences(rows), **quiet
        )
        trainer.fit(HuggingFaceModel.from_data(data, MODEL), data)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--corpora", nargs="+", choices=CORPORA, default=list(CORPORA))
    parser.add_argument("--only", nargs="+", choices=[*SIDES, "gradient"], default=["gradient", "grouped", "trainer"])
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    side_by_side.quiet_on_one_thread()
    corpora = {name: tuple(CORPORA[name](options.data / "corpora")) for name in options.corpora}
    with tempfile.TemporaryDirectory() as cache:
        if "gradient" in options.only:
            compare_gradients(corpora[options.corpora[0]][0], cache)
        for name, corpus in corpora.items() if SIDES.keys() & options.only else ():
            job = Job(*corpus, options.steps, options.batch_size, cache)
            print(f"\n{name}, before training:", job.score(peer()), flush=True)
            sides = {side: partial(job.side, side) for side in options.only if side in SIDES}
            side_by_side.compare(sides, job.score, options.seeds, in_turns=True)


if __name__ == "__main__":
    main()
