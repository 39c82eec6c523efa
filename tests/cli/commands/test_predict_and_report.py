import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_text_buckets import ClassificationDataModule, OrderedPredictions, Seq2SeqDataModule
from lightning_text_buckets.models import TransformerClassifier, TransformerSeq2Seq
from tests.cli.running import QUICK, checkpoint_in, classification, ltb
from tests.ranks import make_trainer
from tests.toys import labelled, pairs, write_csv


@pytest.mark.parametrize("kind", ["classification", "seq2seq"])
def test_a_checkpoint_is_all_that_prediction_needs(kind, tmp_path):
    if kind == "seq2seq":
        make_rows, module, model, options = pairs, Seq2SeqDataModule, TransformerSeq2Seq, ["model.max_new_tokens=5"]
    else:
        make_rows, module, model = labelled, ClassificationDataModule, TransformerClassifier
        options = ["data.val_fraction=0.2"]
    write_csv("train.csv", make_rows(60))
    ltb("train", f"data={kind}", "data.train=train.csv", "tokenizer=char", *QUICK, *options, "hydra.run.dir=run")
    shutil.move("run/last.ckpt", "model.ckpt")
    Path("train.csv").unlink()
    shutil.rmtree("run")
    shutil.rmtree(tmp_path / "ltb-cache")

    write_csv("new.csv", [dict([next(iter(row.items()))]) for row in make_rows(25, seed=5)])
    ltb("predict", "ckpt_path=model.ckpt", "data.predict=new.csv")
    (written,) = Path("runs").glob("*/predictions.jsonl")

    gatherer = OrderedPredictions()
    trainer = make_trainer(callbacks=[gatherer])
    trainer.predict(model.load_from_checkpoint("model.ckpt"), module(predict="new.csv"), ckpt_path="model.ckpt")
    assert [json.loads(line)["prediction"] for line in written.read_text().splitlines()] == gatherer.predictions
    assert len(gatherer.predictions) == 25


def test_what_cannot_be_predicted_is_refused():
    ltb("train", *classification(), *QUICK, "hydra.run.dir=run")
    newer = checkpoint_in("run")
    newer["ltb_config"]["version"] += 1
    torch.save(newer, "newer.ckpt")
    good = "ckpt_path=run/last.ckpt", "data.predict=test.csv"
    for arguments, message in [
        (good[:1], "data.predict is not set"),
        (good[1:], "ckpt_path is not set"),
        ((*good, "output=test.csv"), "would be overwritten"),
        ((*good, "data=seq2seq"), "not saved with a Seq2SeqDataModule"),
        ((*good, "model.width=16"), "weights are those of another model"),
        (("ckpt_path=newer.ckpt",), "Upgrade"),
    ]:
        with pytest.raises(SystemExit, match=message):
            ltb("predict", *arguments)


def test_a_checkpoint_from_python_keeps_its_length_and_task_unless_they_are_typed():
    data = ClassificationDataModule(labelled(60), task="multilabel", max_length=3)
    model, gatherer = TransformerClassifier.from_data(data, width=8, layers=1, heads=4), OrderedPredictions()
    trainer = make_trainer(max_epochs=1, callbacks=[gatherer])
    trainer.fit(model, data)
    trainer.save_checkpoint("python.ckpt")
    write_csv("new.csv", labelled(20, seed=1))
    trainer.predict(model, ClassificationDataModule(predict="new.csv"), ckpt_path="python.ckpt")

    arguments = "predict", "ckpt_path=python.ckpt", "data=classification", "data.predict=new.csv", "model.width=8"
    ltb(*arguments, "output=out.jsonl")
    written = Path("out.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"] for line in written] == gatherer.predictions
    with pytest.raises(SystemExit, match="pass task='multilabel'"):
        ltb(*arguments, "data.task=multiclass")


@pytest.mark.usefixtures("drawn_plots")
def test_the_report_prints_a_table_and_draws_a_plot(capsys):
    ltb("report", *classification(), "batching=buckets", "world_size=4", "data.streaming=true")
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("60 training rows", "4 ranks", "Buckets(max_tokens=256), yours"))
    (folder,) = Path("runs").iterdir()
    assert sorted(path.name for path in folder.iterdir()) == [".hydra", "report.png"]
