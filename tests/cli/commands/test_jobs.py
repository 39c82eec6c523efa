"""Everyday jobs, by commands alone."""

import csv
import json
import shlex
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import pytorch_lightning as pl
import torch

from lightning_text_buckets.cli.commands import class_scores
from lightning_text_buckets.models import TransformerClassifier
from tests.cli.running import QUICK, TRUSTED, checkpoint_in, classification, forked_jobs, ltb, metrics_in
from tests.models.pretrained import save_tiny
from tests.ranks import on_ranks
from tests.toys import labelled, pairs, tagged, write_csv

PRETRAINED = ["model=huggingface", "trainer=cpu", "trainer.enable_progress_bar=false", "trainer.max_epochs=1"]
RUN = "hydra.run.dir=run"
LAST = "ckpt_path=run/last.ckpt"


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def first_lines(source, path, count):
    Path(path).write_text("".join(source.read_text("utf-8").splitlines(keepends=True)[:count]), "utf-8")


@pytest.mark.usefixtures("drawn_plots")
def test_a_pair_classifier_stops_early_and_is_scored_and_applied_on_a_new_file(corpora, monkeypatch):
    sklearn = pytest.importorskip("sklearn.metrics")
    first_lines(corpora / "jnli/valid-v1.3.json", "train.jsonl", 120)
    first_lines(corpora / "jnli/test-v1.3.json", "new.jsonl", 40)
    data = "data=classification data.train=train.jsonl data.text=[sentence1,sentence2] tokenizer=char"
    options = "data.val_fraction=0.25 data.extras=[sentence_pair_id] data.class_weights=balanced"
    stopping = [f"callbacks.early_stopping.{each}" for each in ("enabled=true", "monitor=val/macro_f1", "patience=1")]
    ltb(
        "train",
        *QUICK,
        *f"{data} {options}".split(),
        *stopping,
        "batching.max_tokens=512",
        "trainer.max_epochs=30",
        RUN,
    )
    assert checkpoint_in("run")["epoch"] < 29
    assert any("'mode': 'max'" in key for key in checkpoint_in("run")["callbacks"])

    Path("train.jsonl").unlink()
    monkeypatch.setattr(class_scores, "_plot", plot := Mock(wraps=class_scores._plot))
    ltb("test", LAST, "data.test=new.jsonl", "hydra.run.dir=scored")
    for output in "out.jsonl", "out.csv", "out.parquet":
        ltb("predict", LAST, "data.predict=new.jsonl", "scores=true", f"output={output}")
    table, rows = read_jsonl("out.jsonl"), read_jsonl("new.jsonl")
    classes = ["contradiction", "entailment", "neutral"]
    assert list(table[0]) == ["index", "prediction", "sentence_pair_id", *classes]
    assert pq.read_table("out.parquet").to_pylist() == table
    assert read_csv("out.csv") == [{key: str(value) for key, value in row.items()} for row in table]
    assert [row["sentence_pair_id"] for row in table] == [row["sentence_pair_id"] for row in rows]
    assert all(row["prediction"] == max(classes, key=row.get) for row in table)

    true, said = [row["label"] for row in rows], [row["prediction"] for row in table]
    assert metrics_in("scored")["test/macro_f1"] == pytest.approx(sklearn.f1_score(true, said, average="macro"))
    expected = sklearn.precision_recall_fscore_support(true, said, labels=classes, zero_division=0)
    by_class = [list(row.values()) for row in read_csv("scored/classes.csv")]
    assert pytest.approx(np.array(expected)) == np.array(by_class)[:, 1:].astype(float).T
    assert plot.call_args.args[1].tolist() == sklearn.confusion_matrix(true, said, labels=classes).tolist()
    assert Path("scored/confusion.png").read_bytes().startswith(b"\x89PNG")
    assert not list(Path("scored").glob("*.ckpt"))


@pytest.mark.network
def test_t5_summarizes_with_a_prefix_beams_and_rouge(corpora):
    rouge_scorer = pytest.importorskip("rouge_score.rouge_scorer")
    first_lines(corpora / "scitldr/dev.jsonl", "papers.jsonl", 2)
    data = "data=seq2seq data.train=papers.jsonl data.max_length=48 'data.source={template: \"summarize: {source}\"}'"
    model = "model.name=google-t5/t5-small model.lr=1e-5 model.max_new_tokens=8 model.lora={r:1} export=false"
    ltb("train", *PRETRAINED, *shlex.split(f"{data} {model}"), "trainer.max_steps=1", RUN)
    ltb("test", LAST, "data.test=papers.jsonl", "model.num_beams=2", "hydra.run.dir=scored")
    scorer = rouge_scorer.RougeScorer(["rouge1"])
    rows = zip(read_jsonl("papers.jsonl"), read_jsonl("scored/texts.jsonl"), strict=True)
    expected = np.mean([scorer.score_multi(row["target"], out["prediction"])["rouge1"].fmeasure for row, out in rows])
    assert metrics_in("scored")["test/rouge1"] == pytest.approx(expected)
    assert expected > 0


@forked_jobs
def test_five_folds_end_with_one_table(corpora, capsys):
    write_csv("train.csv", read_csv(corpora / "banking77/test.csv")[:200:4])
    data = "data=classification", "data.train=train.csv", "data.label=category"
    ltb("train", *data, *QUICK, "data.fold=[0,5],[1,5],[2,5],[3,5],[4,5]", "hydra.sweep.dir=sweep", "-m")
    table, losses = read_csv("sweep/results.csv"), [metrics_in(f"sweep/{job}")["val/loss"] for job in range(5)]
    assert [(row["data.fold"], float(row["val/loss"])) for row in table] == [(f"[{n},5]", losses[n]) for n in range(5)]
    assert len(set(losses)) == 5
    printed = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert printed[-3:-1] == [["mean", f"{np.mean(losses):.4f}"], ["std", f"{np.std(losses, ddof=1):.4f}"]]


def test_the_best_checkpoint_is_tested_and_exported_and_a_pipeline_agrees_with_it():
    transformers = pytest.importorskip("transformers")
    best = "test_checkpoint=best", "callbacks.best_checkpoint.mode=max"  # the worst, which is surely not the last
    model = f"model.name={save_tiny('bert')}", "model.lr=0.02", "trainer.max_epochs=6"
    ltb("train", *classification(), "data.val=train.csv", *PRETRAINED, *model, *best, RUN)
    for name in "best/best", "last":
        ltb("test", f"ckpt_path=run/{name}.ckpt", f"hydra.run.dir={name}")
    assert metrics_in("run")["test/loss"] == metrics_in("best/best")["test/loss"] != metrics_in("last")["test/loss"]

    ltb("predict", "ckpt_path=run/best/best.ckpt", "data.predict=test.csv", "scores=true", "output=out.jsonl")
    found = transformers.pipeline("text-classification", "run/model")([row["text"] for row in read_csv("test.csv")])
    for theirs, ours in zip(found, read_jsonl("out.jsonl"), strict=True):
        assert theirs == {"label": ours["prediction"], "score": pytest.approx(ours[ours["prediction"]], abs=1e-5)}


class Exported(TransformerClassifier):
    def save_pretrained(self, folder):
        torch.save(self.head.weight, folder)


def test_the_best_checkpoint_is_exported_also_where_other_processes_tested_it():
    best = "test_checkpoint=best", "callbacks.best_checkpoint.mode=max", "data.val=train.csv", "data.test=null"
    model = f"model._target_={__name__}.Exported.from_data", "model.lr=0.02", "trainer.max_epochs=4"
    on_ranks(1, ltb, "train", *classification(), *QUICK, *model, *best, "trainer.strategy=ddp_fork", RUN)
    for name, is_exported in ("best/best", True), ("last", False):
        saved = torch.load(f"run/{name}.ckpt", weights_only=True)["state_dict"]["head.weight"]
        assert torch.equal(saved, torch.load("run/model")) == is_exported
    assert "train/loss" in Path("run/metrics.1.csv").read_text()


def test_a_finished_run_with_a_monitor_is_validated_when_it_is_resumed():
    ltb("train", *classification(), *QUICK, "data.val=test.csv", "callbacks.early_stopping.enabled=true", RUN)
    ltb("train", LAST, "hydra.run.dir=again")
    assert metrics_in("again")["val/loss"] == metrics_in("run")["val/loss"]


def test_a_run_with_a_monitor_may_end_and_be_resumed_between_validations():
    monitors = (f"callbacks.{name}.enabled=true" for name in ("early_stopping", "best_checkpoint"))
    ltb("train", *classification(), *QUICK, "data.val=test.csv", *monitors, "trainer.max_steps=2", RUN)
    ltb("train", LAST, "trainer.max_steps=3", "hydra.run.dir=resumed")
    assert checkpoint_in("resumed")["global_step"] == 3
    assert "val/loss" in metrics_in("resumed")


class Priced(TransformerClassifier):
    """It has a feature beside the text."""

    def logits_for(self, batch):
        return super().logits_for(batch) * batch.extras["price"][:, None]


def test_testing_reads_the_extras_unless_nothing_can_use_them():
    write_csv("priced.csv", [row | {"price": number} for number, row in enumerate(labelled(9))])
    data = *classification(), "data.train=priced.csv", "data.test=priced.csv", "data.extras={price:float}", *QUICK
    ltb("train", *data, f"model._target_={__name__}.Priced.from_data", RUN)
    ltb("test", LAST, TRUSTED, "hydra.run.dir=scored")
    assert metrics_in("scored")["test/loss"] == metrics_in("run")["test/loss"]
    ours = "model._target_=lightning_text_buckets.models.TransformerClassifier.from_data"
    ltb("test", LAST, ours, "data.test=test.csv", "hydra.run.dir=plain")
    assert metrics_in("plain")["test/loss"] > 0


def support_in(folder):
    return sum(int(row["support"]) for row in read_csv(f"{folder}/classes.csv"))


def test_a_saved_filter_holds_for_its_own_file_from_any_folder_and_for_no_other(monkeypatch):
    write_csv("a.csv", [row | {"part": ["train", "dev", "test"][n // 4]} for n, row in enumerate(labelled(12))])
    splits = "data.train=a.csv", "data.test={path:a.csv,where:{part:[dev,test]}}"
    ltb("train", "data=classification", *splits, *QUICK, RUN)
    for number, typed in enumerate(["{path:a.csv}", "{path:a.csv,encoding:latin-1}"]):
        ltb("test", LAST, f"data.test={typed}", f"hydra.run.dir=whole{number}")
        assert support_in(f"whole{number}") == 12
    Path("test").mkdir()  # which the filter's value does not name
    monkeypatch.chdir("test")
    ltb("test", "ckpt_path=../run/last.ckpt", "hydra.run.dir=scored")
    assert support_in("scored") == 8


class Thrifty(pl.Callback):
    """It logs a costly metric, but not in the sanity check."""

    def on_validation_epoch_end(self, trainer, pl_module):
        if not trainer.sanity_checking:
            self.log("val/costly_loss", 1.0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.val=test.csv", "callbacks.early_stopping.monitor=val/f1"], "Did you mean val/macro_f1"),
        (["data.val=test.csv", "callbacks.best_checkpoint.monitor=accuracy", "test_checkpoint=best"], "val/accuracy"),
        ([], "There is no validation"),
    ],
)
def test_a_monitor_that_is_never_logged_is_an_error_before_training(overrides, message, monkeypatch):
    monkeypatch.setattr(pl.LightningModule, "optimizer_step", lambda *_: pytest.fail("it trained"))
    with pytest.raises(SystemExit, match=f"is never logged.*{message}"):
        ltb("train", *classification(), *QUICK, "callbacks.early_stopping.enabled=true", *overrides)


def test_a_monitor_that_the_users_code_logs_late_needs_the_check_off():
    stopping = "callbacks.early_stopping.enabled=true", "callbacks.early_stopping.monitor=val/costly_loss"
    thrifty = f"+callbacks.thrifty._target_={__name__}.Thrifty"
    ltb("train", *classification(), *QUICK, "data.val=test.csv", thrifty, *stopping, "check_monitors=false", RUN)
    assert metrics_in("run")["val/costly_loss"] == 1


def test_tagging_gives_one_tag_a_word_however_long_the_sentence():
    rows = tagged(30)
    lines = ("".join(map("{} {}\n".format, row["words"].split(), row["tags"].split())) for row in rows)
    Path("a.conll").write_text("\n".join(lines))
    data = "data=token_classification", "data.train=a.conll", "data.test=a.conll", "data.max_length=8"
    ltb("train", *data, *QUICK, "model.width=32", "model.lr=0.03", "model.dropout=0", "trainer.max_epochs=8", RUN)
    assert metrics_in("run")["test/entity_f1"] == 1
    ltb("predict", LAST, "data.predict=a.conll", "output=tags.txt")
    assert Path("tags.txt").read_text().splitlines() == [row["tags"] for row in rows]
    ltb("predict", LAST, "data.predict=a.conll", "output=tags.jsonl", "scores=true")
    for row, out in zip(rows, read_jsonl("tags.jsonl"), strict=True):
        assert [score > 0.5 for score in out["O"]] == [tag == "O" for tag in row["tags"].split()]


def test_a_decoder_trains_packed_and_completes_prompts():
    rows = [{"prompt": row["source"], "completion": "yes indeed"} for row in pairs(40, longest=4)]
    data = "data=causal_lm", f"data.train={write_csv('a.csv', rows)}", "data.test=a.csv", "batching=packed"
    ltb("train", *data, *QUICK, "model.lr=0.05", "trainer.max_epochs=12", "model.max_new_tokens=4", RUN)
    assert metrics_in("run")["test/perplexity"] < 3
    write_csv("new.csv", [{"prompt": "w1 w2 yes"}])
    ltb("predict", LAST, "data.predict=new.csv", "output=out.txt")
    assert Path("out.txt").read_text() == "indeed\n"
    with pytest.raises(SystemExit, match="scores are the probabilities of classes"):
        ltb("predict", LAST, "data.predict=new.csv", "scores=true")


def test_a_checkpoint_whose_config_lacks_newer_options_takes_them():
    ltb("train", "data=seq2seq", f"data.train={write_csv('a.csv', pairs(9))}", *QUICK, "model.max_new_tokens=3", RUN)
    checkpoint = checkpoint_in("run")
    saved = checkpoint["ltb_config"]["config"]
    del saved["model"]["num_beams"], saved["model"]["bleu_tokenizer"], saved["data"]["extras"]
    torch.save(checkpoint, "run/last.ckpt")
    newer = "model.num_beams=2", "model.bleu_tokenizer=char", "data.extras=[target]"
    ltb("predict", LAST, "data.predict=a.csv", *newer, "output=out.csv")
    assert [row["target"] for row in read_csv("out.csv")] == [row["target"] for row in pairs(9)]


@pytest.mark.usefixtures("drawn_plots")
def test_names_and_values_in_a_table_stay_text_and_apart():
    rows = [row | {"label": ["index", "=1+1"][n % 2], "id": f"@{n},\r"} for n, row in enumerate(labelled(8))]
    ltb("train", "data=classification", f"data.train={write_csv('a.csv', rows)}", "data.extras=[id]", *QUICK, RUN)
    ltb("predict", LAST, "data.predict=a.csv", "scores=true", "output=out.csv")
    table = read_csv("out.csv")
    assert list(table[0]) == ["index", "prediction", "id", "score_=1+1", "score_index"]
    assert [row["id"][:4] for row in table] == [f"'@{n}," for n in range(8)]
    ltb("test", LAST, "data.test=a.csv", "hydra.run.dir=scored")
    assert [row["class"] for row in read_csv("scored/classes.csv")] == ["'=1+1", "index"]
    with pytest.raises(SystemExit, match="Scores are written to a file that ends in"):
        ltb("predict", LAST, "data.predict=a.csv", "scores=true", "output=out.txt")
