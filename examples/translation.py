"""Train the reference encoder-decoder on line-aligned files, and score it against two references."""

import random
from pathlib import Path
from tempfile import TemporaryDirectory

import pytorch_lightning as pl

from lightning_text_buckets import Packed, Seq2SeqDataModule
from lightning_text_buckets.models import TransformerSeq2Seq

DIGITS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf", "six": "sechs"}


def write_corpus(stem, lines):
    rng = random.Random(stem.name)
    english = [rng.sample(list(DIGITS), rng.randint(2, 6)) for _ in range(lines)]
    german = "\n".join(" ".join(DIGITS[word] for word in words) for words in english)
    sides = {".en": "\n".join(map(" ".join, english)), ".de": german, ".de2": german.replace("zwei", "zwo")}
    for suffix, text in sides.items():
        stem.with_suffix(suffix).write_text(text, encoding="utf-8")


def main(folder):
    write_corpus(folder / "train", 1000)
    write_corpus(folder / "test", 50)

    data = Seq2SeqDataModule(
        train={"source": folder / "train.en", "target": folder / "train.de"},
        test={"source": folder / "test.en", "references": [folder / "test.de", folder / "test.de2"]},
        batching=Packed(128, width="tight"),  # each step has rows of all lengths
    )
    model = TransformerSeq2Seq.from_data(data, width=64, layers=1, dropout=0.0, max_new_tokens=10)
    trainer = pl.Trainer(max_epochs=5, default_root_dir=folder, log_every_n_steps=10)
    trainer.fit(model, data)
    (metrics,) = trainer.test(model, data, verbose=False)
    print(f"BLEU {metrics['test/bleu']:.1f}")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
