"""Stream shards of unequal size to two DDP processes, with no pass over the data first."""

import random
from pathlib import Path
from tempfile import TemporaryDirectory

import pytorch_lightning as pl

from lightning_text_buckets import MaxTokens, Seq2SeqDataModule, TokenIds
from lightning_text_buckets.models import TransformerSeq2Seq


def byte_ids(text):
    return [*(byte + 3 for byte in text.encode()), 2]


class CountRows(pl.Callback):
    rows = 0

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.rows += batch.num_rows

    def on_train_end(self, trainer, model):
        model.print(f"the ranks saw {model.all_gather(self.rows).sum()} rows between them")


def main(folder):
    rng = random.Random(0)
    for shard, lines in enumerate([700, 50, 250]):
        numbers = (rng.randrange(10 ** rng.randint(1, 12)) for _ in range(lines))
        (folder / f"{shard}.tsv").write_text("".join(f"{number}\t{number:,}\n" for number in numbers))

    # A stream cannot build a vocabulary, so it needs a ready tokenizer: a Hub name, a saved one, or a function.
    tokenizer = TokenIds(259, bos_id=1, eos_id=2, encode=byte_ids)
    data = Seq2SeqDataModule(f"{folder}/*.tsv", streaming=True, tokenizer=tokenizer, batching=MaxTokens(512))
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp_spawn",
        max_epochs=1,
        callbacks=[CountRows()],
        default_root_dir=folder,
    )
    trainer.fit(TransformerSeq2Seq.from_data(data, width=32, layers=1), data)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
