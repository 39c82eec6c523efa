"""Train the reference tagger on a CoNLL file, then find the names in a new sentence."""

import random
from pathlib import Path
from tempfile import TemporaryDirectory

import pytorch_lightning as pl

from lightning_text_buckets import MaxTokens, OrderedPredictions, TokenClassificationDataModule
from lightning_text_buckets.models import TransformerTagger

PEOPLE = ["Ada B-PER\nLovelace I-PER", "Alan B-PER\nTuring I-PER", "Grace B-PER"]
PLACES = ["London B-LOC", "New B-LOC\nYork I-LOC", "Paris B-LOC"]
OTHERS = [f"{word} O" for word in ("met", "in", "left", "today", "and", "saw")]


def write_corpus(path):
    rng = random.Random(0)
    sentences = (rng.choices(PEOPLE + PLACES + OTHERS, k=rng.randint(2, 12)) for _ in range(300))
    path.write_text("\n\n".join("\n".join(lines) for lines in sentences))


def main(folder):
    write_corpus(folder / "train.conll")
    new = [{"words": "Alan Turing met Grace in New York"}]

    data = TokenClassificationDataModule(folder / "train.conll", predict=new, val_fraction=0.1, batching=MaxTokens(256))
    model = TransformerTagger.from_data(data, width=32, lr=0.01)
    predictions = OrderedPredictions()
    trainer = pl.Trainer(max_epochs=4, callbacks=[predictions], default_root_dir=folder, log_every_n_steps=10)
    trainer.fit(model, data)
    print(f"entity F1 {trainer.callback_metrics['val/entity_f1']:.2f}")
    trainer.predict(model, data)
    print(*predictions.predictions[0])


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
