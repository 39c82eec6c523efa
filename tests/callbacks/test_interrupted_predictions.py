"""Predictions are written as they come, and an interrupted file is taken up by the same job alone."""

import json
import os
import re
import signal
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import pytorch_lightning as pl
import torch

from lightning_text_buckets import ClassificationDataModule, MaxTokens, OrderedPredictions, TokenIds
from lightning_text_buckets.callbacks.partial_output import take_over
from lightning_text_buckets.callbacks.prediction_files import PredictionFile
from lightning_text_buckets.common import locks
from lightning_text_buckets.loading import chunked
from tests.cli.running import QUICK, classification, ltb
from tests.ranks import make_trainer, on_ranks
from tests.toys import labelled, write_csv


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "ROWS_PER_RANK", 8)


class Scorer(pl.LightningModule):
    """Its scores are exact, so they do not depend on the batch. It stops at the row ``last``."""

    def __init__(self, last=None, stop=None, weight=1.0, shift=0, hidden=0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(weight))
        self.shift, self._hidden, self._last, self._stop, self._seen = shift, hidden, {last}, stop, []

    def predict_step(self, batch, batch_idx):
        if self._last.intersection(batch.indices.tolist()):
            (self._stop or interrupt)()
        self._seen += batch.indices.tolist()
        winner = ((batch["input_ids"] * batch["attention_mask"]).sum(1) * self.weight + self.shift).long() % 3
        return torch.nn.functional.one_hot(winner, 3) / 4 + 0.25


def interrupt():
    raise InterruptedError


def word_numbers(text):
    return [int(word[1:]) + 2 for word in text.split()]


def predict(path, model=None, rows=None, keep=False, trainer=None, encode=word_numbers, **options):
    """Returns the rows that the model was given. The longer ones are cut into windows."""
    defaults = {"max_length": 8, "overlong": "split", "overlap": 2, "extras": "label", "batching": MaxTokens(24)}
    tokenizer = TokenIds(64, encode=encode)
    data = ClassificationDataModule(
        predict=rows or labelled(50), classes=list("abc"), tokenizer=tokenizer, **defaults | options
    )
    model, writer = model or Scorer(), OrderedPredictions(path, scores=Path(path).suffix != ".txt", keep=keep)
    make_trainer(callbacks=[writer], **trainer or {}).predict(model, data, return_predictions=False)
    assert len(writer.predictions) == (50 if keep else 0)
    return set(model._seen)


def content(path):
    return pq.read_table(path).to_pylist() if path.endswith(".parquet") else Path(path).read_text()


def interrupted(path):
    with pytest.raises(InterruptedError):
        predict(path, Scorer(last=30))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "txt"])
def test_an_interrupted_file_is_finished_as_if_nothing_had_happened(suffix, monkeypatch):
    path, whole = f"out/a.{suffix}", f"whole.{suffix}"
    interrupted(path)
    assert not Path(path).exists()
    with Path(f"{path}.partial").open("ab") as partial:
        partial.write(b"half a row")
    done = json.loads(Path(f"{path}.partial.json").read_text())["rows"]
    assert 20 < done <= 30
    assert predict(path, batching=MaxTokens(16)) == set(range(done, 50))
    assert [each.name for each in Path("out").iterdir()] == [f"a.{suffix}"]
    monkeypatch.setattr(chunked, "ROWS_PER_RANK", 1000)
    predict(whole, keep=True)
    assert content(path) == content(whole)


@pytest.mark.parametrize(
    "change",
    [
        lambda: {"model": Scorer(weight=2.0)},
        lambda: {"model": Scorer(shift=1)},
        lambda: {"model": Scorer(hidden=1)},
        lambda: {"rows": labelled(49) + labelled(1, seed=1)},
        lambda: {"overlap": 1},
        lambda: {"extras": "text"},
        lambda: {"trainer": {"precision": "64-true"}},
        lambda: {"transform": lambda batch: batch},
        lambda: os.truncate("a.csv.partial", 100) or {},
    ],
    ids=["weights", "attribute", "private", "input", "limits", "extras", "precision", "transform", "damage"],
)
def test_another_job_starts_again(change, caplog):
    interrupted("a.csv")
    assert predict("a.csv", **change()) == set(range(50))
    assert "written anew" in caplog.text
    assert len(Path("a.csv").read_text().splitlines()) == 51


def test_a_tokenizer_function_that_gives_other_tokens_starts_again():
    def encode(text):
        return [numbers.get(word, 2) for word in text.split()]

    numbers = {"w1": 3}
    with pytest.raises(InterruptedError):
        predict("a.csv", Scorer(last=30), encode=encode)
    numbers["w1"] = 4
    assert predict("a.csv", encode=encode) == set(range(50))


def test_rows_are_taken_over_only_from_a_run_of_the_same_job_that_has_ended(monkeypatch):
    for name, job in ("other", "another job"), ("running", "job"), ("ended", "job"):
        file = PredictionFile(Path(name), job=job)
        file.append([name], {}, {})
        file.commit()
        file.abandon()
    running = Path("running.partial").stat()
    monkeypatch.setattr(locks, "try_lock", lambda descriptor: not os.path.samestat(os.fstat(descriptor), running))
    take_over(Path("new"), "job", map(Path, ["missing", "other", "running", "ended"]))
    PredictionFile(Path("new"), job="job").finish()
    assert content("new") == "ended\n"


def predict_on_rank(last):
    chunked.ROWS_PER_RANK = 8
    return predict("a.jsonl", Scorer(last, lambda: os.kill(os.getpid(), signal.SIGKILL)))


@pytest.mark.ranks
def test_a_run_that_was_killed_on_two_ranks_goes_on_on_three():
    on_ranks(2, predict_on_rank, 30, may_die=True)
    done = json.loads(Path("a.jsonl.partial.json").read_text())["rows"]
    assert done > 10
    assert set().union(*on_ranks(3, predict_on_rank, None)) == set(range(done, 50))
    predict("whole.jsonl")
    assert content("a.jsonl") == content("whole.jsonl")


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="only Linux says which pages are resident")
def test_the_tokens_of_finished_chunks_leave_memory():
    def resident_kilobytes():
        mappings = re.findall(r"ltb-cache.*\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
        return sum(map(int, mappings))

    rows, tokenizer = [{"text": [5] * 20_000}] * 100, TokenIds(100_000)
    data = ClassificationDataModule(predict=rows, classes=["a", "b"], tokenizer=tokenizer, max_length=None)
    before = resident_kilobytes()
    assert sum(batch.num_rows for batch in data.predict_dataloader()) == 100
    assert 0 < resident_kilobytes() - before < 4000  # of 8,000


def test_parquet_takes_types_that_show_only_in_later_rows():
    file = PredictionFile(Path("a.parquet"))
    file.append([[]], {"id": [1], "price": [1], "note": [None]}, {})
    file.append([[{"label": "a"}]], {"id": ["b"], "price": [0.5], "note": ["c"]}, {})
    file.finish()
    assert content("a.parquet") == [
        {"index": 0, "prediction": [], "id": "1", "price": 1.0, "note": None},
        {"index": 1, "prediction": [{"label": "a"}], "id": "b", "price": 0.5, "note": "c"},
    ]


def stop_at_fourth_batch(self, trainer, model, batch, batch_idx):
    if batch_idx == 3:
        raise KeyboardInterrupt


@pytest.mark.parametrize("output", [["output=a.jsonl"], []], ids=["named", "default"])
def test_the_command_goes_on(output, monkeypatch):
    ltb("train", *classification(), *QUICK, "trainer.max_epochs=1", "hydra.run.dir=run")
    write_csv("new.csv", labelled(60, seed=2))
    arguments = "predict", "ckpt_path=run/last.ckpt", "data.predict=new.csv"
    ltb(*arguments, "output=whole")
    monkeypatch.setattr(OrderedPredictions, "on_predict_batch_start", stop_at_fourth_batch)
    with pytest.raises((SystemExit, KeyboardInterrupt)):
        ltb(*arguments, *output)
    first, rest = next(Path().rglob("*.jsonl.partial")).read_text(), []
    monkeypatch.setattr(OrderedPredictions, "on_predict_batch_start", lambda *args: rest.extend(args[3].indices))
    ltb(*arguments, *output)
    assert 0 < len(first.splitlines()) == 60 - len(rest)
    (path,) = [*Path().glob("a.jsonl*"), *Path().glob("runs/*/predictions.jsonl*")]
    assert [json.loads(line)["prediction"] for line in path.read_text().splitlines()] == content("whole").split()
