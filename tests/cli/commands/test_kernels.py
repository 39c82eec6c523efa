"""compile=true, and cuDNN attention."""

from unittest.mock import patch

import pytest
import torch
from torch.nn import functional as F

from tests.cli.cluster import same_weights
from tests.cli.running import QUICK, classification, ltb

compiled_calls = []


@torch._dynamo.register_backend
def counting(graph, inputs):
    def run(*arguments):
        compiled_calls.append(torch.is_grad_enabled())
        return graph(*arguments)

    return run


def test_a_compiled_run_and_a_plain_one_resume_each_other():
    torch.compiler.reset()
    compiled = "compile=true", "compile_backend=counting"
    arguments = *classification(), *QUICK, "model.dropout=0", "batching.max_tokens=4096", "trainer.max_epochs=3"
    ltb("train", *arguments, "trainer.max_steps=3", "hydra.run.dir=plain")
    assert not compiled_calls
    ltb("train", *arguments, *compiled, "trainer.max_steps=3", "hydra.run.dir=compiled")
    assert compiled_calls == 3 * 2 * [True]  # the encoder and the head, in training alone
    assert same_weights("plain", "compiled")

    longer = "trainer.max_epochs=4", "trainer.max_steps=4"
    ltb("train", "ckpt_path=compiled/last.ckpt", "compile=false", *longer, "hydra.run.dir=plain_after")
    ltb("train", "ckpt_path=plain/last.ckpt", *compiled, *longer, "hydra.run.dir=compiled_after")
    assert len(compiled_calls) == 4 * 2
    assert same_weights("plain_after", "compiled_after")
    with pytest.raises(SystemExit, match="compile_backend must be one of"):
        ltb("train", *arguments, "compile=true", "compile_backend=absent")


def test_attention_avoids_cudnn_unless_it_is_allowed():
    attend = F.scaled_dot_product_attention

    def allowed_in(*command):
        seen = set()

        def spy(*args, **kwargs):
            seen.add(torch.backends.cuda.cudnn_sdp_enabled())
            return attend(*args, **kwargs)

        with patch.object(F, "scaled_dot_product_attention", spy):
            ltb(*command)
        return seen

    predict = "predict", "ckpt_path=run/last.ckpt", "data.predict=test.csv"
    assert allowed_in("train", *classification(), *QUICK, "trainer.max_steps=1", "hydra.run.dir=run") == {False}
    assert allowed_in(*predict) == {False}
    assert allowed_in(*predict, "cudnn_attention=true") == {True}
