"""The commands under sharded strategies."""

import os
from pathlib import Path

import pytest
import torch
from pytorch_lightning.strategies import FSDPStrategy

from lightning_text_buckets.common.checkpoint_files import joined_weights
from tests.cli.cluster import WATCH, in_job, steps_taken
from tests.cli.running import QUICK, TRUSTED, checkpoint_in, classification, ltb
from tests.models.pretrained import save_tiny
from tests.ranks import on_ranks

MODEL_PARALLEL = "_target_: pytorch_lightning.strategies.ModelParallelStrategy, tensor_parallel_size: 1"


class FSDPOnCPU(FSDPStrategy):
    """Lightning refuses the class itself on a CPU."""


def _run_sharded(folder, arguments):
    os.chdir(folder)
    sharded = *arguments, f"trainer.strategy={{{MODEL_PARALLEL}, data_parallel_size: 2}}"
    by_value = "+trainer.gradient_clip_algorithm=value", "trainer.gradient_clip_val=0.01", "trainer.max_steps=2"
    statuses = [
        in_job(*arguments, "hydra.run.dir=ddp"),
        in_job(*sharded, "hydra.run.dir=run", SEND="SIGTERM train 4 1"),
    ]
    if os.environ["RANK"] == "0":  # as if it had been killed between the two moves that replace a folder
        Path("run/last.ckpt").rename("run/last.ckpt.old")
    return [
        *statuses,
        in_job(*sharded, "hydra.run.dir=run", requeues=1),
        in_job(*sharded, *by_value, "hydra.run.dir=by_value"),
        in_job("train", "ckpt_path=run/last.ckpt", TRUSTED, "trainer.max_epochs=3", "hydra.run.dir=longer"),
        in_job(*sharded, "model.parts=[head]", "hydra.run.dir=partly"),
    ]


@pytest.mark.ranks
def test_a_sharded_run_clips_resumes_and_predicts_as_ddp_does():
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/sharded.yaml").write_text("_target_: tests.cli.cluster.Sharded\nparts: [embedding, head]")
    options = "model=sharded", "data.val=test.csv", "batching.max_tokens=128", "callbacks.best_checkpoint.enabled=true"
    trainer = (
        "trainer={accelerator: cpu, devices: 2, max_epochs: 2, gradient_clip_val: 0.1, enable_progress_bar: false}"
    )
    options += "callbacks.lr_finder.enabled=false", "trainer.strategy=ddp", WATCH
    arguments = "train", "--config-dir=conf", *classification(), *options, "++" + trainer
    for *statuses, refusal in on_ranks(2, _run_sharded, Path.cwd(), arguments):
        assert statuses == [0, 143, 0, 0, 0]
        assert "embedding.weight and head.bias are not sharded over the same device mesh" in refusal
    steps = checkpoint_in("ddp")["global_step"]
    assert steps_taken() == [*range(steps), *range(steps), 0, 1, *range(steps, steps * 3 // 2)]
    torch.testing.assert_close(joined_weights("run/last.ckpt"), checkpoint_in("ddp")["state_dict"])
    assert [path.name for path in Path("run").glob("last*")] == ["last.ckpt"]
    assert Path("longer/best/best.ckpt/meta.pt").exists()

    for folder in "ddp", "run":
        ltb("predict", f"ckpt_path={folder}/last.ckpt", TRUSTED, "data.predict=test.csv", f"output={folder}.txt")
    assert Path("run.txt").read_text() == Path("ddp.txt").read_text()
    with pytest.raises(SystemExit, match="Resume it with the strategy that saved it"):
        ltb("train", "ckpt_path=run/last.ckpt", TRUSTED, "trainer=cpu")


def test_an_export_that_fsdp_would_prevent_is_refused_before_training():
    model = "model=huggingface", f"model.name={save_tiny('bert')}", "trainer=cpu", "trainer.gradient_clip_val=null"
    strategies = [f"{{_target_: {__name__}.FSDPOnCPU}}"]
    ((message,),) = on_ranks(1, _refusals, Path.cwd(), ("train", *classification(), *model), strategies)
    assert "Set export=false" in message


def _refusals(folder, arguments, strategies):
    os.chdir(folder)
    return [in_job(*arguments, f"trainer.strategy={strategy}") for strategy in strategies]


def test_what_cannot_work_is_refused_by_name():
    refusals = {
        "deepspeed_stage_2": "cannot read DeepSpeed's checkpoints",
        f"{{{MODEL_PARALLEL}}}": "TransformerClassifier has none",
        f"{{_target_: {__name__}.FSDPOnCPU}}": "Set trainer.gradient_clip_val=null",
    }
    (messages,) = on_ranks(1, _refusals, Path.cwd(), ("train", *classification(), *QUICK), list(refusals))
    for message, expected in zip(messages, refusals.values(), strict=True):
        assert expected in message
