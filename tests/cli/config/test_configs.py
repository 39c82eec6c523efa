import csv
import gzip
import hashlib
import inspect
import json
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module
from hydra.utils import get_object
from omegaconf import OmegaConf

from lightning_text_buckets.cli.config.build import build_data
from lightning_text_buckets.cli.docstrings import docstrings
from tests.cli.running import ltb, metrics_in

ROOT = Path(__file__).parents[3]
OPTIONS = sorted(f"{path.parent.name}={path.stem}" for path in ROOT.glob("conf/*/*.yaml"))
MASKED_LM = "examples.masked_lm.MaskedLM"

# What each preset's files look like.
SAMPLES = {
    "banking77": "text,category\nhello,greeting\ngo away,insult\n",
    "goemotions": "so glad\t0,1\tid1\nalas\t2\tid2\n",
    "scitldr": 2 * (json.dumps({"source": ["One.", "Two."], "target": ["Short.", "Brief."]}) + "\n"),
    "e2e": "mr,ref\nname[A],It is A.\nname[B],It is B.\n",
    "multi30k": "one line\nanother\n",
}


def composed(*overrides):
    with initialize_config_module("lightning_text_buckets.conf", version_base="1.3"):
        return compose("train", list(overrides))


def files_in(node):
    """Each ``{path, sha256}`` of a preset."""
    if OmegaConf.is_dict(node):
        yield from [node] if "sha256" in node else (file for child in node.values() for file in files_in(child))


@pytest.fixture
def server():
    Path("served").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=Path("served").resolve())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.mark.parametrize("option", [option for option in OPTIONS if option.startswith(("data", "batching", "token"))])
def test_every_data_config_builds(option):
    needed = {"tokenizer=huggingface": ["tokenizer.name=a/b"], "data=own_task": [f"data.task._target_={MASKED_LM}"]}
    needed["data=question_answering"] = needed["data=embedding"] = needed["data=preference"] = ["model.name=a/b"]
    config = composed("data=classification", option, *needed.get(option, ()))
    kind = type(build_data(config)).__name__
    assert config.model._target_.endswith("Seq2Seq.from_data") == (kind == "Seq2SeqDataModule")


@pytest.mark.parametrize(
    "kind", ["classification", "seq2seq", "causal_lm", "question_answering", "preference", "embedding", "own_task"]
)
def test_every_argument_of_a_datamodule_is_a_key(kind):
    data = composed(f"data={kind}").data
    arguments = inspect.signature(get_object(data._target_)).parameters.keys()
    assert data.keys() - {"_target_", "_convert_"} == arguments


@pytest.mark.parametrize("name", ["lr_finder", "budget_finder", "padding_monitor"])
def test_callbacks_have_the_same_defaults_as_in_python(name):
    node = composed().callbacks[name]
    defaults = {key: each.default for key, each in inspect.signature(get_object(node._target_)).parameters.items()}
    assert defaults.keys() == node.keys() - {"enabled", "_target_"}
    defaults.pop("dirpath", None)
    assert {key: node[key] for key in defaults} == defaults


@pytest.mark.parametrize("preset", SAMPLES)
def test_a_preset_downloads_and_checks_its_files(preset, server):
    config = composed(f"data={preset}", f"base_url={server}")
    files = list(files_in(config.data))
    content = gzip.compress(SAMPLES[preset].encode()) if preset == "multi30k" else SAMPLES[preset].encode()
    for file in files:
        served = Path(file.path.replace(server, "served"))
        served.parent.mkdir(parents=True, exist_ok=True)
        served.write_bytes(content)
    with pytest.raises(ValueError, match=files[0].sha256):
        build_data(config).setup()

    for file in files:
        file.sha256 = hashlib.sha256(content).hexdigest()
    build_data(config).setup()
    shutil.rmtree("served")  # a second run needs no server
    data = build_data(config)
    assert len(data.train_dataloader().dataset) == len(data.test_dataloader().dataset) == 2


@pytest.mark.parametrize(
    ("preset", "rows"), {"banking77": 10_003, "goemotions": 43_410, "scitldr": 1992, "e2e": 4672}.items()
)
def test_a_preset_reads_the_real_corpus(preset, rows, server, corpora):
    with (corpora / "MANIFEST.tsv").open() as manifest:
        for entry in csv.DictReader(manifest, delimiter="\t"):
            served = Path("served", entry["repo"], entry["commit"], entry["path_in_repo"])
            served.parent.mkdir(parents=True, exist_ok=True)
            served.symlink_to(corpora / entry["file"])
    data = build_data(composed(f"data={preset}", f"base_url={server}"))
    data.setup()
    assert len(data.train_dataloader().dataset) == rows


def test_the_embedded_corpus_holds_out_a_tenth_and_trains_seq2seq():
    kept, held_out = ({row["text"] for row in docstrings(flag)} for flag in (False, True))
    assert not kept & held_out
    assert len(held_out) == pytest.approx(len(docstrings()) / 10, rel=0.3)
    short = "trainer.max_steps=1", "trainer.limit_val_batches=1", "model.width=8", "model.max_new_tokens=2"
    ltb("train", "data=docstring_names", *short, "callbacks=none", "hydra.run.dir=run")
    assert "val/bleu" in metrics_in("run")


def test_every_other_option_composes():
    for option in OPTIONS:
        if not option.startswith(("data", "batching", "token", "default_callbacks", "engine", "recipe")):
            assert composed(option)[option.partition("=")[0]] is not None


def shipped_files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.suffix in (".py", ".pyi", ".yaml")}


def test_the_wheel_runs_outside_the_checkout():
    for name in "lightning_text_buckets", "conf":
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, "source")
    installed = Path("installed").resolve()

    def run(*line):
        environment = os.environ | {"PYTHONPATH": str(installed)}
        done = subprocess.run([sys.executable, *line], capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("-m", "build", "--wheel", "--no-isolation", "--outdir=dist", "source")
    run(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-compile",
        f"--target={installed}",
        *Path("dist").iterdir(),
    )
    configs = {"conf" / each for each in shipped_files(ROOT / "conf")}
    assert (
        shipped_files(installed / "lightning_text_buckets") == shipped_files(ROOT / "lightning_text_buckets") | configs
    )
    shutil.rmtree("source")
    printed = run(
        installed / "bin/ltb-train", "trainer.max_steps=2", "model.width=8", "callbacks.lr_finder.num_steps=20"
    )
    assert "val/accuracy" in printed
    assert "with random batches" in printed
