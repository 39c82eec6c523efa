"""The runs that `record.py` makes with a release, and that the tests make again with today's code.

Only public names are used here, so that this file runs under every release.
"""

import hashlib
import json
import os
from functools import cache
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist

from lightning_text_buckets import (
    Buckets,
    CharVocab,
    ClassificationDataModule,
    CorpusFile,
    Field,
    FixedSize,
    MaxTokens,
    Mix,
    NamedSets,
    Seq2SeqDataModule,
    SortedPool,
    TokenIds,
    WordVocab,
)
from tests.ranks import make_trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"

POLICIES = {
    "max_tokens": MaxTokens(96),
    "drop_last": MaxTokens(64, drop_last=True, sort_by=0, width_multiple=4),
    "buckets": Buckets(3, max_tokens=96),
    "static": Buckets(boundaries=[6, 10, 16], batch_size=6, static_shapes=True),
    "sorted_pool": SortedPool(6, pool_batches=3),
    "fixed_size": FixedSize(7),
}


def file(name):
    return str(FIXTURES / "v1" / "corpora" / name)


def classification(train=None, **options):
    return ClassificationDataModule(train or file("large.csv"), **{"batching": MaxTokens(96)} | options)


def seq2seq(train=None, **options):
    columns = {"source": "text", "target": "reply", "batching": MaxTokens(96)}
    return Seq2SeqDataModule(train or file("large.csv"), **columns | options)


def mix(**shares):
    return Mix({"large": file("large.csv"), "small": file("small.jsonl")}, **shares)


def vocabulary():
    return ClassificationDataModule(tokenizer=FIXTURES / "v1" / "vocabulary.json").tokenizers["text"]


def streamed(module, train=None, **options):
    ready = {"tokenizer": vocabulary(), "streaming": True, "buffer_size": 14}
    classes = {"classes": list("abc")} if module is classification else {}
    return module(train or [file("large.csv"), file("small.jsonl")], **ready | classes | options)


MODES = {
    "indexed": lambda module, **options: module(**options),
    "mixed": lambda module, **options: module(mix(temperature=9), **options),
    "streamed": streamed,
    "streamed mix": lambda module, **options: streamed(module, mix(weights=[2, 1]), steps_per_epoch=6, **options),
}


def split_at_spaces(text):
    return text.split(" ")


def in_memory():
    return [json.loads(line) for line in Path(file("small.jsonl")).read_text(encoding="utf-8").splitlines()]


def with_options():
    """DataModules that between them use every option, with all four splits."""
    others = {"val": file("small.jsonl"), "test": NamedSets({"a": file("small.parquet"), "b": in_memory()})}
    others["predict"] = file("small.jsonl")
    return {
        "multilabel": classification(label="tags", task="multilabel", label_separator="|", val_fraction=0.2, seed=4),
        "regression": classification(text=["text", "reply"], label="score", task="regression", val_fraction=0.3),
        "held out of a mix": classification(mix(weights=[1, 1]), val_fraction=0.2),
        "filtered": classification(min_length=4, max_length=9, overlong="drop", classes=list("cab"), **others),
        "references": seq2seq(
            source="label", references=["reply", "text"], group_references=True, eval_batching=FixedSize(2), **others
        ),
        "fields": seq2seq(
            fields={"topic": Field("label", end=[]), "backward": Field("reply", target=True, reverse=True)},
            tokenizer={"source": WordVocab(min_count=8), "target": WordVocab(), "topic": CharVocab()},
            max_length={"source": 8},
            max_length_ratio=3,
            decoder_start_id=0,
            **others,
        ),
        "filtered stream": streamed(seq2seq, max_length=10, overlong="drop", max_length_ratio=2),
    }


def digest(batch):
    """A short hash of all that a model can see of a batch."""
    tensors = {**batch.inputs, "rows": batch.indices, "real": batch.row_mask, **batch.lengths}
    described = [
        (key, str(tensor.dtype), tensor.tolist()) for key, tensor in tensors.items() if torch.is_tensor(tensor)
    ]
    described += [round(batch.loss_scale, 9), batch.num_rows, batch.num_targets, batch.references, batch.corpus]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:6]


def digests(loaders, epochs=1):
    loaders = loaders if isinstance(loaders, list) else [loaders]
    return " ".join(digest(batch) for loader in loaders for _ in range(epochs) for batch in loader)


def every_batch():
    """This rank's batches in every case: two epochs of training, and one pass over each other split."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("gloo")
    found = {
        f"{module.__name__}, {mode}, {name}": digests(make(module, batching=policy).train_dataloader(), epochs=2)
        for module in (classification, seq2seq)
        for mode, make in MODES.items()
        for name, policy in POLICIES.items()
    }
    for name, data in with_options().items():
        found[f"{name}, train"] = digests(data.train_dataloader(), epochs=2)
        for split in "val", "test", "predict":
            found[f"{name}, {split}"] = digests(getattr(data, f"{split}_dataloader")())
    return found


def large_streams():
    """A stream shuffles within blocks of about a megabyte, so its saved positions rely on where those end."""
    rows = [{"text": f"w{row % 40} " + "é€" * (1 + row % 397), "label": "abc"[row % 3]} for row in range(2500)]
    table = "text,label\n" + "".join(f"{row['text']},{row['label']}\n" for row in rows)
    files = {
        "a.csv": table,
        "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
        "a.json": json.dumps(rows, ensure_ascii=False, indent=1),
    }
    for name, text in files.items():
        Path(name).write_bytes(text.encode())
    Path("b.csv").write_bytes(table.encode("utf-16"))
    sources = {name: name for name in files} | {"b.csv": CorpusFile("b.csv", encoding="utf-16"), "list": rows}
    options = {"max_length": 8, "buffer_size": 900, "batching": MaxTokens(4096)}
    encode = cache(vocabulary().encode)  # with no unknown id, since a stream of mostly unknown tokens is refused
    options["tokenizer"] = TokenIds(vocabulary().vocab_size, eos_id=3, encode=lambda text: encode(text[:12]))
    return {
        name: digests(streamed(classification, each, **options).train_dataloader()) for name, each in sources.items()
    }


# For each checkpoint: its DataModule, and the number of ranks in each run that it was saved after.
CHECKPOINTS = {
    "seq2seq": (lambda: with_options()["fields"], [1]),
    "mix": (lambda: classification(mix(temperature=9), batching=MaxTokens(48)), [1]),
    "function": (lambda: classification(tokenizer=split_at_spaces), [1]),
    "other_ranks": (lambda: classification(batching=MaxTokens(40)), [2, 3]),
    "streamed_mix": (lambda: MODES["streamed mix"](seq2seq), [1]),
    "multilabel": (lambda: with_options()["multilabel"], [1]),
    "memory": (lambda: classification(in_memory(), batching=MaxTokens(32)), [1]),
    "parquet": (lambda: seq2seq(file("small.parquet"), batching=MaxTokens(32)), [1]),
    "aligned": (
        lambda: Seq2SeqDataModule({"source": file("text.txt"), "target": file("reply.txt.gz")}, batching=MaxTokens(32)),
        [1],
    ),
    # The first release read these otherwise than later ones do, and its checkpoints go on reading them so.
    "class_label": (lambda: classification(file("read_otherwise.parquet"), batching=MaxTokens(32)), [1]),
    "class_label_reordered": (
        lambda: classification(file("read_otherwise.parquet"), classes=list("zyx"), batching=MaxTokens(32)),
        [1],
    ),
    "tuples": (
        lambda: classification(
            file("read_otherwise.parquet"), label="tuple", task="multilabel", batching=MaxTokens(32)
        ),
        [1],
    ),
    "segments": (
        lambda: classification(
            file("read_otherwise.parquet"), text="input_ids", tokenizer=TokenIds(64), batching=MaxTokens(32)
        ),
        [1],
    ),
}


def arguments():
    """What `save_hyperparameters` may pickle into a checkpoint, under the name of the module that defines it."""
    splits = [CorpusFile("a.csv", header=True), Mix({"a": "a.csv"}), NamedSets({"a": "a.csv"})]
    return [*splits, *POLICIES.values(), Field(1, reverse=True), WordVocab(2), CharVocab(), TokenIds(9)]


class OneWeight(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return self.weight * batch.loss_scale

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Steps(pl.Callback):
    """Notes each training step in `Steps.taken`, which works also where a command builds the callback."""

    taken = None

    def on_train_start(self, trainer, model):
        Steps.taken = []

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        Steps.taken.append(f"{trainer.current_epoch}:{batch_idx}:{digest(batch)}")


def train(name, checkpoint=None, max_steps=-1, save_as=None):
    """The steps that this rank takes, until `max_steps` or the end of the second epoch."""
    trainer = make_trainer(max_epochs=2, max_steps=max_steps, limit_val_batches=0, callbacks=[Steps()])
    trainer.fit(OneWeight(), CHECKPOINTS[name][0](), ckpt_path=checkpoint, weights_only=True)
    if save_as:
        trainer.save_checkpoint(save_as, weights_only=False)
    return Steps.taken


NOTE_STEPS = "+callbacks.steps._target_=tests.releases.cases.Steps"
