"""The runs that were recorded with the release 7d2ede9, on corpora that later releases split, read or batch otherwise.

Only public names are used here, so that this file runs under that release too. With that release installed,
`python -m tests.releases.cases_7d2ede9` made `tests/fixtures/7d2ede9`.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import torch

from lightning_text_buckets import (
    CausalLMDataModule,
    ClassificationDataModule,
    CorpusFile,
    DatasetDataModule,
    MaxTokens,
    Packed,
    PadCollate,
    Seq2SeqDataModule,
    Template,
    TokenClassificationDataModule,
)
from tests.cli.cluster import in_job
from tests.cli.running import ltb
from tests.models.pretrained import save_tiny
from tests.ranks import make_trainer, on_ranks
from tests.releases.cases import FIXTURES, NOTE_STEPS, OneWeight, Steps, digests

STORED = FIXTURES / "7d2ede9"
STEPS = 3
CHAT_TEMPLATE = (
    "{% for turn in messages %}<s> {{ 'w1' if turn.role == 'user' else 'w2' }} {{ turn.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> w2 {% endif %}"
)


def words(seed, count):
    return " ".join(f"w{(seed * 7 + place * place) % 37 + 3}" for place in range(count))


def row(number):
    """Each text stands three times."""
    text, reply = words(number % 20, number % 20 % 9 + 2), words(number, number % 5 + 1)
    return {
        "text": text,
        "reply": reply,
        "marked": f"你好，{reply}。\n  {reply}",
        "label": "abc"[number % 3],
        "spelled": ["good", "Good", "bad", "N/A"][number % 4],
        "score": number % 7 / 2,
        "weight": number % 3 + 1,
        "tags": " ".join(["B-X", "I-X", "O", "0" if number == 4 else "O"][at % 4] for at in range(len(text.split()))),
        "messages": [{"role": "user", "content": text}, {"role": "assistant", "content": reply}],
    }


def write_files():
    rows = list(map(row, range(60)))
    files = {
        "rows.jsonl": "".join(json.dumps(each) + "\n" for each in rows),
        "long.csv": "text,label\n" + "".join(f"{words(n, 40 + n % 30)},{'ab'[n % 2]}\n" for n in range(400)),
        "headed.tsv": "utterance\tverdict\n" + "".join(f"{each['text']}\t{each['label']}\n" for each in rows),
        "columns.conll": "".join(
            "".join(f"{word}\t{'BI'[at % 2]}-X\tO\n" for at, word in enumerate(each["text"].split())) + "\n"
            for each in rows
        ),
    }
    for name, text in files.items():
        Path(name).write_bytes(text.encode())
    if (STORED / "tiny-llama").exists():
        shutil.copytree(STORED / "tiny-llama", "tiny-llama")


def split_at_spaces(text):
    return text.split(" ")


def pad_ids(examples):
    return {"input_ids": PadCollate()(examples)}


def dataset(**options):
    examples = [list(range(n, n + n % 19 + 1)) for n in range(options.pop("count"))]
    return DatasetDataModule(examples, examples[:9], lengths=len, targets=len, collate=pad_ids, **options)


SMALL = {"batching": MaxTokens(48)}
HELD_OUT = SMALL | {"val_fraction": 0.2}
PRETRAINED = {"tokenizer": "./tiny-llama"}

# For each checkpoint: its DataModule, and its number of ranks.
CHECKPOINTS = {
    "classification": (
        lambda: ClassificationDataModule(
            "rows.jsonl", text=Template("w0 {text}"), weight="weight", class_weights="balanced", **HELD_OUT
        ),
        1,
    ),
    "fold": (lambda: ClassificationDataModule("rows.jsonl", fold=(1, 4), train_fraction=0.9, **SMALL), 2),
    "spellings": (lambda: ClassificationDataModule("rows.jsonl", label="spelled", **HELD_OUT), 1),
    "scores_as_classes": (lambda: ClassificationDataModule("rows.jsonl", label="score", **SMALL), 1),
    "regression": (lambda: ClassificationDataModule("rows.jsonl", label="score", task="regression", **HELD_OUT), 1),
    "header_as_row": (lambda: ClassificationDataModule("headed.tsv", text=0, label=1, **SMALL), 1),
    "function": (lambda: ClassificationDataModule("rows.jsonl", tokenizer=split_at_spaces, **SMALL), 1),
    "default_budget": (lambda: ClassificationDataModule("long.csv", val_fraction=0.1), 1),
    "seq2seq": (lambda: Seq2SeqDataModule("rows.jsonl", source="text", target="marked", **HELD_OUT), 1),
    "completions": (
        lambda: CausalLMDataModule(
            "rows.jsonl", prompt="text", completion="marked", val_fraction=0.2, batching=Packed(96)
        ),
        1,
    ),
    "chats": (
        lambda: CausalLMDataModule(
            "rows.jsonl", messages="messages", chat_template=CHAT_TEMPLATE, **PRETRAINED, **HELD_OUT
        ),
        1,
    ),
    "streamed_text": (
        lambda: CausalLMDataModule(
            "long.csv", text="text", max_length=60, streaming=True, buffer_size=150, **PRETRAINED
        ),
        1,
    ),
    "tagging": (lambda: TokenClassificationDataModule("rows.jsonl", words="text", max_length=8, **HELD_OUT), 1),
    "tags_by_position": (lambda: TokenClassificationDataModule(CorpusFile("columns.conll"), **SMALL), 1),
    "dataset": (lambda: dataset(count=60, **SMALL), 2),
    "dataset_default_budget": (lambda: dataset(count=2000), 1),
}


def train(name, checkpoint=None, max_steps=-1, save_as=None):
    """This rank's steps until `max_steps` or the end of the second epoch, and its validation batches."""
    data = CHECKPOINTS[name][0]()
    trainer = make_trainer(max_epochs=2, max_steps=max_steps, limit_val_batches=0, callbacks=[Steps()])
    trainer.fit(OneWeight(), data, ckpt_path=checkpoint, weights_only=True)
    if save_as:
        trainer.save_checkpoint(save_as, weights_only=False)
    return {"steps": Steps.taken, "val": digests(data.val_dataloader())}


COMMON = ["data.train=rows.jsonl", "batching.max_tokens=96", "model.lr=0.01", "trainer=cpu", "trainer.max_epochs=2"]
TINY = ["model.width=4", "model.heads=1", "model.layers=1"]
LLAMA = ["model=huggingface", "model.name=./tiny-llama"]
COMMANDS = {
    "lora": [
        *("data=causal_lm", "data.prompt=text", "data.completion=reply", "data.val_fraction=0.2", *LLAMA),
        *("model.lora={r:2}", "model.max_new_tokens=4"),
    ],
    "pretrained_classifier": ["data=classification", "data.val_fraction=0.2", *LLAMA],
    "translator": ["data=seq2seq", "data.source=text", "data.target=marked", "model.max_new_tokens=4", *TINY],
    "tagger": ["data=token_classification", "data.words=text", *TINY],
    "decoder": ["data=causal_lm", "data.prompt=text", "data.completion=reply", "model.max_new_tokens=4", *TINY],
}
# SLURM restarts the same command line, which SIGTERM stops in its first start.
JOB = ["data=classification", *COMMON, *TINY, "+callbacks.watch._target_=tests.cli.cluster.Watch", "hydra.run.dir=job"]


def predictions(checkpoint):
    ltb("predict", f"ckpt_path={checkpoint}", "data.predict=rows.jsonl", "output=predicted.txt")
    lines = Path("predicted.txt").read_text(encoding="utf-8").splitlines()
    Path("predicted.txt").unlink()
    return lines[:20]


def keep(run, name):
    checkpoint = torch.load(f"{run}/last.ckpt", weights_only=True)
    checkpoint["ltb_config"]["folder"] = "."  # the one change: a fixture names no folder of the machine that made it
    torch.save(checkpoint, STORED / f"{name}.ckpt")


def record():
    STORED.mkdir()
    write_files()
    shutil.copytree(save_tiny("llama", causal=True), STORED / "tiny-llama")
    recorded = {}
    for name, (_, world_size) in CHECKPOINTS.items():
        saved = str(STORED / f"{name}.ckpt")
        on_ranks(world_size, train, name, None, STEPS, saved)
        recorded[name] = on_ranks(world_size, train, name, saved)
    for name, arguments in COMMANDS.items():
        ltb("train", *COMMON, *arguments, f"trainer.max_steps={STEPS}", f"hydra.run.dir={name}")
        keep(name, name)
        ltb("train", f"ckpt_path={name}/last.ckpt", "trainer.max_steps=-1", NOTE_STEPS)
        recorded[name] = {"steps": Steps.taken, "predictions": predictions(f"{name}/last.ckpt")}
    in_job("train", *JOB, SEND=f"SIGTERM train {STEPS - 1} 0")
    keep("job", "job")
    (STORED / "resumed.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    from tests.releases import cases_7d2ede9  # whose functions the ranks can import

    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["LTB_CACHE_DIR"] = scratch
        cases_7d2ede9.record()
