"""A Hub model or an export needs no checkpoint, in `Predictor` and in the commands."""

import csv
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import sacrebleu

from lightning_text_buckets import CausalLMDataModule, ClassificationDataModule, Predictor, Seq2SeqDataModule, Template
from lightning_text_buckets.tasks.classification.objective import Multiclass
from tests.cli.running import ltb, ltb_process, metrics_in
from tests.inference.test_checkpoints import ROWS, TEXTS, edit_checkpoint, train
from tests.models.pretrained import save_tiny
from tests.releases import cases_7d2ede9
from tests.toys import pairs, write_csv

transformers = pytest.importorskip("transformers")
from lightning_text_buckets.models import HuggingFaceModel  # noqa: E402

QUIET = "trainer.enable_progress_bar=false"


def records(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def export_translator():
    name = save_tiny("t5")
    columns = {"source": Template("w7 w8 {body} ${{x}}"), "target": "title"}
    data = Seq2SeqDataModule(ROWS, predict=ROWS, tokenizer=name, max_length=8, truncation_side="left", **columns)
    model = HuggingFaceModel.from_data(data, name, max_new_tokens=4, num_beams=2)
    expected = train(data, model).predictions
    model.save_pretrained("export")
    shutil.rmtree(name)
    return expected


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
def test_a_classifier_has_the_pipelines_classes_and_scores(problem_type, tmp_path, capfd):
    name = save_tiny("bert", head=["yes", "maybe", "no"], problem_type=problem_type)
    expected = transformers.pipeline("text-classification", name, top_k=None)(TEXTS)
    capfd.readouterr()
    found = Predictor.from_checkpoint(name).predict(TEXTS, scores=True)
    assert capfd.readouterr() == ("", "")
    assert [path.name for path in tmp_path.iterdir()] == [Path(name).name]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours["scores"] == pytest.approx({each["label"]: each["score"] for each in theirs}, abs=1e-5)


def test_the_commands_take_a_model_and_use_its_classes():
    name = save_tiny("bert", head=["YES", "MAYBE", "NO"])
    expected = [each["label"] for each in transformers.pipeline("text-classification", name)(TEXTS)]
    write_csv("test.csv", [{"sentence": text, "label": "no"} for text in TEXTS])
    ltb("predict", f"model.name={name}", "data.predict=test.csv", "data.text=sentence", "output=out.txt", QUIET)
    assert Path("out.txt").read_text().split() == expected
    ltb("test", f"ckpt_path={name}", "data.test=test.csv", "data.text=sentence", "hydra.run.dir=run", QUIET)
    assert metrics_in("run")["test/accuracy"] == pytest.approx(expected.count("NO") / len(TEXTS))
    with Path("run/classes.csv").open() as file:
        assert [int(row["support"]) for row in csv.DictReader(file)] == [0, 0, len(TEXTS)]


def test_a_model_without_a_head_for_the_task_is_refused():
    name = save_tiny("bert")
    with pytest.raises(ValueError, match="Fine-tune it first"):
        Predictor.from_checkpoint(name)
    with pytest.raises(ValueError, match="Fine-tune it first"):
        Predictor.from_checkpoint(name, data=ClassificationDataModule, task="regression")
    write_csv("test.csv", [{"text": "w1", "label": 0}, {"text": "w2", "label": 1}])
    with pytest.raises(SystemExit, match="Fine-tune it first"):
        ltb("test", f"model.name={name}", "data=classification", "data.task=multiclass", "data.test=test.csv")


def test_an_export_is_evaluated_as_it_was_trained_or_not_at_all():
    expected = export_translator()
    assert len(set(expected)) > 1
    assert Predictor.from_checkpoint("export").predict(TEXTS) == expected
    write_csv(
        "test.csv", [{"body": row["body"], "title": text or "w1"} for row, text in zip(ROWS, expected, strict=True)]
    )
    ltb("test", "model.name=export", "data.test=test.csv", "hydra.run.dir=run", QUIET)
    references = [text or "w1" for text in expected]
    assert records("run/texts.jsonl") == [
        {"index": row, "prediction": text, "references": [references[row]]} for row, text in enumerate(expected)
    ]
    bleu = sacrebleu.BLEU()
    assert metrics_in("run")["test/bleu"] == pytest.approx(bleu.corpus_score(expected, [references]).score)
    assert json.loads(Path("run/signatures.json").read_text())["test/bleu"] == str(bleu.get_signature())

    with pytest.raises(SystemExit, match="the Template of source"):
        ltb("predict", "model.name=export", "data.predict=test.csv", "data.source=body")
    with pytest.raises(ValueError, match="the Template of source"):
        Predictor.from_checkpoint("export", source="body")
    assert Predictor.from_checkpoint("export", source=Template("w7 w8 {a} ${{x}}")).predict(TEXTS) == expected


def test_neither_an_export_nor_a_checkpoint_runs_code():
    export_translator()
    description = json.loads(Path("export/ltb.json").read_text())
    description["arguments"]["fields"] = {"more": {"_target_": "os.mkdir", "path": "made"}}
    Path("export/ltb.json").write_text(json.dumps(description))
    with pytest.raises(SystemExit, match="would run code"):
        ltb("predict", "model.name=export", "data.predict=new.csv")
    edit_checkpoint(lambda checkpoint: checkpoint["hyper_parameters"].update(attn_implementation="./their/kernel"))
    with pytest.raises(ValueError, match=r"attn_implementation.*would run code"):
        Predictor.from_checkpoint("model.ckpt")
    assert Predictor.from_checkpoint("model.ckpt", attn_implementation="eager").predict(["w1"])


def test_a_string_is_a_question_to_a_model_that_was_trained_on_chats():
    name = save_tiny("llama", causal=True)
    questions = [[{"role": "user", "content": text}] for text in TEXTS[:6]]
    chats = [{"turns": [*question, {"role": "assistant", "content": "w3"}]} for question in questions]
    options = {"messages": "turns", "chat_template": cases_7d2ede9.CHAT_TEMPLATE, "tokenizer": name}
    data = CausalLMDataModule(chats, predict=chats, **options)
    model = HuggingFaceModel.from_data(data, name, max_new_tokens=3)
    expected = train(data, model).predictions
    model.save_pretrained("export")
    for path in "model.ckpt", "export":
        predictor = Predictor.from_checkpoint(path)
        assert predictor.predict(TEXTS[:6]) == predictor.predict(questions) == expected


def test_an_export_that_says_nothing_follows_its_runs_checkpoint():
    expected = export_translator()
    Path("export/ltb.json").unlink()
    Path("export").rename("model")
    Path("model.ckpt").rename("last.ckpt")
    assert Predictor.from_checkpoint("model").predict(TEXTS) == expected

    Path("model").rename("moved")
    with pytest.raises(ValueError, match=r"may be an export of version 0\.1.*source=Template"):
        Predictor.from_checkpoint("moved")
    with pytest.raises(SystemExit, match=r"data\.source="):
        ltb("predict", "model.name=moved", "data.predict=new.csv")
    options = {"source": Template("w7 w8 {a} ${{x}}"), "max_length": 8, "max_new_tokens": 4, "num_beams": 2}
    assert Predictor.from_checkpoint("moved", **options).predict(TEXTS) == expected


@pytest.mark.parametrize(
    ("labels", "metric"),
    [(("no", "yes"), "accuracy"), ((0, 1), "accuracy"), ((1, 5), "pearson"), ((0, 1, 2), "pearson")],
)
def test_one_logit_of_no_stated_kind_is_scored_as_the_labels_are(labels, metric):
    name = save_tiny("bert", head=["LABEL_0"])
    logits = Predictor.from_checkpoint(name).predict(TEXTS)
    write_csv("test.csv", [{"text": text, "label": labels[row % len(labels)]} for row, text in enumerate(TEXTS)])
    ltb("test", f"model.name={name}", "data.test=test.csv", "hydra.run.dir=run", QUIET)
    found = metrics_in("run")[f"test/{metric}"]
    if metric == "accuracy":
        assert found == pytest.approx(sum((logit > 0) == row % 2 for row, logit in enumerate(logits)) / len(TEXTS))


@dataclass(frozen=True)
class Scaled(Multiclass):
    scale: float = 1.0

    def loss(self, net, batch):
        return self.scale * super().loss(net, batch)


def test_an_export_is_scored_with_the_fields_of_its_objective():
    name = save_tiny("bert", head=list("abc"))
    data = ClassificationDataModule(ROWS, text="body", label="kind", tokenizer=name)
    HuggingFaceModel.from_data(data, name, objective=Scaled(scale=0.0)).save_pretrained("export")
    write_csv("test.csv", ROWS)
    ltb("test", "model.name=export", "+model.objective=Scaled", "data.test=test.csv", "hydra.run.dir=run", QUIET)
    assert metrics_in("run")["test/loss"] == 0


@pytest.mark.ranks
def test_generated_texts_are_the_same_on_any_number_of_ranks():
    write_csv("a.csv", pairs(11))
    write_csv("b.csv", pairs(1, seed=1))
    arguments = [f"model.name={save_tiny('t5')}", "data.test={corpora: {a: a.csv, b: b.csv}}", QUIET]
    arguments += ["model.max_new_tokens=4", "batching.max_tokens=64", "model.text_metrics=[chrf]"]
    ltb("test", *arguments, "hydra.run.dir=one")
    finished = ltb_process("test", *arguments, "trainer=ddp", "trainer.devices=2", "hydra.run.dir=two")
    assert not finished.returncode, finished.stderr
    for name in "texts-a.jsonl", "texts-b.jsonl", "signatures.json":
        assert Path("one", name).read_bytes() == Path("two", name).read_bytes()
    assert [row["references"] for row in records("two/texts-a.jsonl")] == [[row["target"]] for row in pairs(11)]
