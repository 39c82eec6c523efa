"""One pass through the package with only what it requires. `.ci/smoke` runs it, in a process of its own."""

import gzip
import io
import math
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from lightning_text_buckets import ClassificationDataModule, MaxTokens
from tests.cli.running import QUICK, SMALL, classification, ltb, metrics_in
from tests.corpus.hub import TOKEN, mock_hub
from tests.corpus.serving import drop, refuse
from tests.ranks import make_trainer
from tests.toys import Toy, labelled, pairs, rows_in, write_csv


def test_nothing_optional_is_installed():
    assert list(filter(find_spec, ["lightning", "transformers"])) == []


def test_a_dataset_and_a_tokenizer_from_the_hub(monkeypatch, tmp_path):
    table, archive, shard = Path(write_csv("a.csv", labelled(30))).read_bytes(), io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr("a.csv", table)
    pq.write_table(pa.Table.from_pylist(labelled(15)), shard)
    files = {"a.csv.gz": gzip.compress(table), "a.zip": archive.getvalue()}
    files |= {f"data/{n}.parquet": shard.getvalue() for n in (1, 2)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "[UNK]": 1, "w1": 2}, unk_token="[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.add_special_tokens(["[PAD]"])
    model = {"tokenizer.json": words.to_str().encode(), "tokenizer_config.json": b'{"pad_token": "[PAD]"}'}

    with mock_hub({"acme/private": {"main": files}, "acme/model": {"main": model}}) as hub:
        environment = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        for variable in environment.items():
            monkeypatch.setenv(*variable)
        from huggingface_hub import constants

        assert hub.url == constants.ENDPOINT, "huggingface_hub was imported too early"
        root = "hf://datasets/acme/private"
        for path in f"{root}/a.csv.gz", f"{root}@main/data/*.parquet", f"zip://*.csv::{root}/a.zip":
            for streaming in True, False:
                options = {"tokenizer": "acme/model", "classes": list("abc"), "streaming": streaming}
                data = ClassificationDataModule(path, **options)
                assert data.tokenizers["text"].encode("w1 w2") == [2, 1]
                hub.storage.faults = [refuse(503), drop(20)]
                assert sum(batch.num_rows for batch in data.train_dataloader()) == 30


def test_a_run_resumes_within_an_epoch():
    model = Toy()
    for steps, checkpoint in (3, None), (-1, "stopped.ckpt"):
        trainer = make_trainer(max_epochs=1, max_steps=steps)
        trainer.fit(model, ClassificationDataModule(labelled(60), batching=MaxTokens(64)), ckpt_path=checkpoint)
        trainer.save_checkpoint("stopped.ckpt")
    assert rows_in(model.batches) == list(range(60))


def test_the_commands(capsys):
    data, sweep = classification(), "callbacks.lr_finder.num_steps=20"
    ltb("train", *data, *SMALL, sweep, "hydra.run.dir=run")
    assert 0 <= metrics_in("run")["test/accuracy"] <= 1
    ltb("predict", "ckpt_path=run/last.ckpt", "data.predict=test.csv", "output=labels.txt")
    assert len(Path("labels.txt").read_text().splitlines()) == 20
    ltb("report", *data, "output=report.png")
    assert Path("report.png").read_bytes().startswith(b"\x89PNG")
    ltb("cache", "prune=true", "older_than=1d")
    assert "Removed 0 entries" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="no such file"):
        ltb("report", *data, "data.train=missing.csv")


def test_translation_is_scored():
    path = write_csv("pairs.csv", pairs(20, longest=5))
    ltb("train", "data=seq2seq", f"data.train={path}", f"data.test={path}", *QUICK, "hydra.run.dir=run")
    assert math.isfinite(metrics_in("run")["test/bleu"])
