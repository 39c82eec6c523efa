"""Train the reference classifier on a CSV file, then label new lines in their own order."""

import random
from pathlib import Path
from tempfile import TemporaryDirectory

import pytorch_lightning as pl

from lightning_text_buckets import ClassificationDataModule, MaxTokens, OrderedPredictions
from lightning_text_buckets.models import TransformerClassifier

TOPICS = {"food": "soup bread rice salad", "sport": "goal race match team", "weather": "rain snow wind sun"}
FILLER = "the a of today we saw some very good"


def write_corpus(path):
    rng = random.Random(0)
    lines = ["text,topic"]
    for topic in rng.choices(list(TOPICS), k=600):
        words = rng.choices(FILLER.split(), k=rng.randint(1, 15)) + rng.choices(TOPICS[topic].split(), k=2)
        lines.append(f"{' '.join(words)},{topic}")
    path.write_text("\n".join(lines))


def main(folder):
    write_corpus(folder / "train.csv")
    (folder / "new.txt").write_text("we saw a very good match\nrain today\nsome soup\n")

    data = ClassificationDataModule(
        train=folder / "train.csv", predict=folder / "new.txt", label="topic", val_fraction=0.1, batching=MaxTokens(256)
    )
    model = TransformerClassifier.from_data(data)
    predictions = OrderedPredictions()
    trainer = pl.Trainer(max_epochs=3, callbacks=[predictions], default_root_dir=folder, log_every_n_steps=10)
    trainer.fit(model, data)
    trainer.predict(model, data)
    print(predictions.predictions)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
