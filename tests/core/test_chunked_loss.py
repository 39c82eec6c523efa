"""In chunks, the loss and its gradients are those of whole logits."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, strategies as st
from torch.nn import functional as F

from lightning_text_buckets.core import chunked_loss
from lightning_text_buckets.core.chunked_loss import LogitTransform, Targets, linear_cross_entropy

small_chunks = patch.object(chunked_loss, "chunk_size", lambda _: 4)


def layer_and_ids(labels, dtype):
    torch.manual_seed(labels)
    tensors = [torch.randn(*shape, dtype=dtype, requires_grad=True) for shape in ((labels, 5), (11, 5), (11,))]
    return tensors, torch.randint(11, (labels,))


@small_chunks
@given(
    labels=st.integers(0, 13),
    scale=st.sampled_from([1.0, 0.3]),
    cap=st.sampled_from([None, 2.0]),
    smoothing=st.sampled_from([0.0, 0.2]),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_they_agree_for_any_transform_weights_and_upstream_gradient(labels, scale, cap, smoothing, flags):
    is_summed, is_frozen, has_bias, has_offset = flags
    (states, weight, bias), ids = layer_and_ids(labels, torch.float64)
    weight.requires_grad_(not is_frozen), bias.requires_grad_(not is_frozen)
    bias, offset = bias if has_bias else None, torch.randn(1, 11).double() * has_offset
    weights = torch.rand(labels).double().round(decimals=1) if is_summed else None

    logits = F.linear(states, weight, bias) * scale
    logits = (logits if cap is None else cap * torch.tanh(logits / cap)) + offset
    expected = F.cross_entropy(logits, ids, reduction="none", label_smoothing=smoothing)
    expected = expected @ weights if is_summed else expected
    arguments = states, weight, bias, Targets(ids, smoothing, weights), LogitTransform(scale, cap, offset)
    found, upstream = linear_cross_entropy(*arguments), torch.randn_like(expected)

    trained = [each for each in (states, weight, bias) if each is not None and each.requires_grad]
    gradients = torch.autograd.grad(expected, trained, upstream)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(found, trained, upstream, retain_graph=True), gradients)
    with torch.no_grad():
        torch.testing.assert_close([found, linear_cross_entropy(*arguments)], [expected] * 2)


@small_chunks
@pytest.mark.parametrize("is_autocast", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_half_precision_they_agree_under_a_grad_scalers_factor(dtype, is_autocast):
    """Without the factor, these weights would round every gradient to 0 in float16."""
    tensors, ids = layer_and_ids(13, torch.float32 if is_autocast else dtype)
    targets = Targets(ids, weights=torch.full((13,), 2.0**-30))
    with torch.autocast("cpu", dtype, enabled=is_autocast):
        losses = linear_cross_entropy(*tensors, targets), targets.cross_entropy(F.linear(*tensors))
    found, expected = ([loss * 2**30, *torch.autograd.grad(loss * 2**30, tensors)] for loss in losses)
    torch.testing.assert_close(found, expected, atol=4 * torch.finfo(dtype).eps, rtol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("device", "keeps_logits"), [("cpu", False), ("meta", True)])
def test_only_a_cpu_takes_a_few_million_logits_in_chunks(device, keeps_logits):
    states, weight = (torch.randn(lines, 2, device=device, requires_grad=True) for lines in (600, 4000))
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda _: None):
        linear_cross_entropy(states, weight, None, Targets(torch.zeros(600, dtype=torch.long, device=device)))
    assert (600 * 4000 in sizes) == keeps_logits
