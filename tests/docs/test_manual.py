"""Every example script, and every Python block of the README and the docs, runs as it stands."""

import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import pytorch_lightning as pl

import lightning_text_buckets
from lightning_text_buckets import models
from tests.cli.running import checkpoint_in, ltb, metrics_in
from tests.toys import labelled, write_csv

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PRINTS = {
    "classification": r"\['sport', 'weather', 'food'\]",
    "custom_policy": r"rank 1, step 0: \d+ rows in \w\w,",
    "embedding": "Ask desk Cedar",
    "finetune_huggingface": r"loss 0\.\d+ after \d+ steps",
    "masked_lm": "rain wind snow rain wind",
    "packed_lstm": r"loss 0\.0\d",
    "plain_pytorch": "500 of 500",
    "preferences": r"accuracy 100%.*\n.*with",
    "speech_frames": r"(9\d|100) of 100 clips",
    "streaming_ddp": r"the ranks saw 1000 rows",
    "tagging": r"B-PER I-PER O B-PER O B-LOC I-LOC",
    "translation": r"BLEU (100|[6-9]\d)\.",
}
MARKS = {
    "embedding.md": pytest.mark.network,
    "embedding.py": pytest.mark.network,
    "finetune_huggingface.py": pytest.mark.network,
    "models.md": pytest.mark.network,
    "question_answering.md": pytest.mark.network,
    "streaming_ddp.py": pytest.mark.ranks,
}


@pytest.fixture(autouse=True)
def _files_like_banking77():
    for name in "train.csv", "test.csv":
        write_csv(name, [{"text": row["text"], "category": row["label"]} for row in labelled(30)])


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def marked(files):
    return [pytest.param(file, id=file.name, marks=MARKS.get(file.name, ())) for file in files]


@pytest.mark.parametrize("script", marked(sorted(ROOT.glob("examples/*.py"))))
def test_example(script, capfd):
    if "ddp" in script.stem:
        subprocess.run([sys.executable, script], check=True, timeout=300)
    else:
        with pl.utilities.seed.isolate_rng():
            pl.seed_everything(0)
            runpy.run_path(str(script), run_name="__main__")
    assert re.search(PRINTS[script.stem], capfd.readouterr().out)


@pytest.mark.parametrize("page", marked(filter(python_blocks, PAGES)))
def test_python_blocks(page):
    """Blocks share a namespace, and check themselves with `assert`."""
    namespace = {"__name__": "__main__"}
    with pl.utilities.seed.isolate_rng(), patch.dict(os.environ):
        pl.seed_everything(0)
        for number, block in enumerate(python_blocks(page), 1):
            exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


def test_the_tutorials_commands(monkeypatch):
    """Its training is interrupted, and the step after its resume must score the final weights."""
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8").replace("\\\n", "")
    lines = [shlex.split(line) for line in re.findall(r"^ltb-(.*)", page, re.MULTILINE)]
    first, *others = (line for line in lines if "model=huggingface" not in line)  # docs/models.md trains that

    def interrupt(model):
        if model.current_epoch == 1:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patched:
        patched.setattr(models.TransformerClassifier, "on_train_epoch_start", interrupt)
        with pytest.raises(SystemExit, match="143"):
            ltb(*first, "model.dropout=0")
    for line in others:
        ltb(*line)
    assert checkpoint_in("runs/first")["epoch"] == 7
    ltb(*first, "model.dropout=0", "data.test=test.csv", "hydra.run.dir=whole")
    assert metrics_in("runs/scored")["test/loss"] == pytest.approx(metrics_in("whole")["test/loss"], rel=1e-4)
    assert len(Path("predictions.csv").read_text().splitlines()) == 1 + 30
    assert Path("runs/scored/confusion.png").exists()


def test_the_api_reference_has_every_exported_name():
    listed = re.findall(r"^::: lightning_text_buckets\.(.+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    in_models = [f"models.{name}" for name in (*models.__all__, "HuggingFaceModel")]
    assert sorted(listed) == sorted([*lightning_text_buckets.__all__, *in_models])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"(?m)^#+ (.+)", (page.parent / (file or page.name)).read_text(encoding="utf-8"))
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
