"""The checkpoints of the release 7d2ede9 go on at their next batch, with the split that they had."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cli.cluster import in_job, steps_taken
from tests.cli.running import ltb
from tests.ranks import on_ranks
from tests.releases import cases_7d2ede9 as cases, streams
from tests.releases.cases import NOTE_STEPS, Steps
from tests.toys import rows_in

RECORDED = json.loads((cases.STORED / "resumed.json").read_text())


@pytest.fixture(autouse=True)
def _files():
    cases.write_files()


def resume_twice(name):
    """A checkpoint that today's code saves must keep what the older one had."""
    first = cases.train(name, cases.STORED / f"{name}.ckpt", cases.STEPS + 1, "again.ckpt")
    second = cases.train(name, "again.ckpt")
    assert first["val"] == second["val"]
    return {"steps": first["steps"] + second["steps"], "val": second["val"]}


@pytest.mark.ranks
@pytest.mark.parametrize("name", cases.CHECKPOINTS)
def test_a_checkpoint_resumes(name):
    world_size = cases.CHECKPOINTS[name][1]
    assert (on_ranks(world_size, resume_twice, name) if world_size > 1 else [resume_twice(name)]) == RECORDED[name]


@pytest.mark.parametrize("name", cases.COMMANDS)
def test_a_run_of_the_command_resumes_and_predicts(name):
    checkpoint = cases.STORED / f"{name}.ckpt"
    ltb("train", f"ckpt_path={checkpoint}", "trainer.max_steps=-1", NOTE_STEPS)
    assert Steps.taken == RECORDED[name]["steps"]
    assert cases.predictions(checkpoint) == RECORDED[name]["predictions"]


@pytest.mark.ranks
def test_streams_of_three_ranks_resume_on_two():
    recorded = json.loads(streams.STORED.read_text())
    first, second = on_ranks(2, streams.read, {name: saved["state"] for name, saved in recorded.items()})
    rest = {
        name: [batch for step in zip(first[name][1], second[name][1], strict=True) for batch in step] for name in first
    }
    assert rows_in(rest["streamed"]) == rows_in(recorded["streamed"]["rest"])
    # A mix has no end, but the batches that were left of its buffer come first.
    left = recorded["streamed mix"]["rest"][:3]
    assert all(batch in rest["streamed mix"][:6] for batch in left)


def test_a_requeued_job_goes_on():
    Path("job").mkdir()
    shutil.copy(cases.STORED / "job.ckpt", "job/last.ckpt")
    assert in_job("train", *cases.JOB, requeues=1) == 0
    assert steps_taken()[0] == cases.STEPS
