"""A pretrained decoder under LoRA, by the commands alone."""

import csv
import json
from pathlib import Path

import pytest
import torch

from tests.cli.running import checkpoint_in, ltb, metrics_in
from tests.models.pretrained import save_tiny
from tests.toys import pairs

pytest.importorskip("peft")


def train(*arguments):
    rows = ({"prompt": row["source"], "completion": " " + row["target"]} for row in pairs(8, longest=6))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = "data=causal_lm data.train=rows.jsonl data.val=rows.jsonl trainer=cpu trainer.enable_progress_bar=false"
    model = f"model=huggingface model.name={save_tiny('llama', causal=True)} model.lora=true model.lr=0.01"
    ltb("train", *data.split(), *model.split(), "model.max_new_tokens=3", "hydra.run.dir=run", *arguments)


def epochs_with(metric):
    with Path("run/metrics.csv").open() as file:
        return sum(bool(row.get(metric)) for row in csv.DictReader(file))


def test_it_trains_few_epochs_generates_in_the_test_and_leaves_adapters():
    train("data.test=rows.jsonl", "model.dtype=bfloat16", "model.gradient_checkpointing=true", "scheduler=cosine")
    assert (epochs_with("val/loss"), epochs_with("val/bleu"), epochs_with("test/bleu")) == (3, 0, 1)
    assert not any("base_layer" in name for name in checkpoint_in("run")["state_dict"])
    for number, source in enumerate(["ckpt_path=run/last.ckpt", "ckpt_path=run/adapter", "model.name=run/model"]):
        ltb("test", source, "data.test=rows.jsonl", f"hydra.run.dir=test{number}")
        loss = pytest.approx(metrics_in("run")["test/loss"], rel=0.02 if number else 1e-6)  # they load in float32
        assert metrics_in(f"test{number}")["test/loss"] == loss
    ltb("train", "ckpt_path=run/last.ckpt", "trainer.max_epochs=4", "hydra.run.dir=run")
    assert checkpoint_in("run")["global_step"] == 4
    assert Path("run/adapter.1").is_dir()


def test_a_monitor_of_generated_texts_gets_them_and_its_best_weights_are_exported():
    train("callbacks.early_stopping.enabled=true", "callbacks.early_stopping.monitor=val/chrf", "model.lr=0.3")
    assert epochs_with("val/chrf") == 4
    ltb("test", "model.name=run/adapter", "data.test=rows.jsonl", "hydra.run.dir=test")
    assert metrics_in("test")["test/loss"] == pytest.approx(metrics_in("run")["val/loss"])


def test_a_token_is_not_written_and_a_checkpoint_chooses_no_place_to_write(capsys):
    train("+model.pretrained_options.token=hf_secret", "+model.pretrained_options.attention_dropout=0.1")
    assert epochs_with("val/bleu") == 1  # with no test, the last weights are scored
    assert not [file for file in Path("run").rglob("*") if file.is_file() and b"hf_secret" in file.read_bytes()]
    checkpoint = checkpoint_in("run")
    checkpoint["ltb_config"]["config"]["model"]["pretrained_options"] |= {"offload_folder": "x", "trust_remote_code": 1}
    torch.save(checkpoint, "theirs.ckpt")
    with pytest.raises(SystemExit) as stopped:
        ltb("test", "ckpt_path=theirs.ckpt", "data.test=rows.jsonl")
    message = f"{stopped.value}{capsys.readouterr().err}"
    assert "pretrained_options.offload_folder" in message
    assert "pretrained_options.trust_remote_code" in message
    retyped = "model.pretrained_options.offload_folder=null", "model.pretrained_options.trust_remote_code=false"
    ltb("test", "ckpt_path=theirs.ckpt", "data.test=rows.jsonl", *retyped)
