"""Attention by groups of rows gives what attention under a mask gives."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, strategies as st
from torch._dynamo.testing import CompileCounter
from torch.nn import functional as F

from lightning_text_buckets import CausalLMDataModule, FixedSize, Packed, models
from lightning_text_buckets.models import row_attention
from lightning_text_buckets.models.attention import same_row
from lightning_text_buckets.models.layers import attend
from tests.models.cases import TASKS, make_data, make_model
from tests.models.test_packed import loss_and_gradients
from tests.toys import sentences


def free_groups():
    """Small rows would otherwise never be worth grouping."""
    return patch.multiple(row_attention, _TOKEN_COST=0, _KERNEL_COST=0, _LEAST_PAIRS=0)


def positions_of(sequences):
    """With at least one token of padding, which is -1."""
    lines = [torch.cat([torch.arange(length) for length in lengths]) for lengths in sequences]
    return F.pad(torch.nn.utils.rnn.pad_sequence(lines, batch_first=True, padding_value=-1), (0, 1), value=-1)


pairs_of_lengths = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=5)


@given(st.lists(pairs_of_lengths, max_size=3), st.sampled_from(["encoder", "decoder", "across"]))
def test_results_and_gradients_are_those_under_a_mask(sequences, kind):
    sequences = [*sequences, [(2, 3)] * 9]
    asking, seen = (positions_of([[row[side] for row in each] for each in sequences]) for side in (0, kind == "across"))
    is_real, positions = asking >= 0, (asking.clamp(min=0), seen.clamp(min=0))
    groups = row_attention.WithinRows(*positions, causal=kind == "decoder")
    with free_groups():
        assert isinstance(groups.form(), row_attention.RowGroups)

    torch.manual_seed(0)
    inputs = torch.randn(*asking.shape, 4, requires_grad=True), torch.randn(*seen.shape, 8, requires_grad=True)
    found = []
    for mask in groups, same_row(*positions).tril() if kind == "decoder" else same_row(*positions):
        results = attend(*inputs, mask, heads=2)
        assert results.isfinite().all()
        found.append((results[is_real], torch.autograd.grad(results[is_real].square().sum(), inputs)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("task", TASKS)
def test_each_reference_model_has_the_gradients_of_rows_alone(task):
    alone, packed = (make_data(task, batching=policy) for policy in (FixedSize(1), Packed(256, width=128)))
    model = make_model(task, "ours", alone).eval()
    expected = loss_and_gradients(model, alone)
    with free_groups(), patch.object(row_attention, "same_row", side_effect=AssertionError("a mask was made")):
        torch.testing.assert_close(loss_and_gradients(model, packed), expected, atol=1e-5, rtol=1e-5)
        with torch.autocast("cpu"):
            assert loss_and_gradients(model, packed)[0].item() == pytest.approx(expected[0].item(), 0.02)


def test_a_flat_batch_scores_about_the_pairs_of_its_rows():
    data = CausalLMDataModule(
        [{"text": text} for text in sentences(60, longest=60)], text="text", batching=Packed(4096, width=None)
    )
    model, (batch,) = models.TransformerDecoder.from_data(data, width=8, heads=1, layers=1), data.train_dataloader()
    with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as kernel:
        model.summed_loss(batch)
    scored = sum(len(call.args[0]) * call.args[0].shape[2] * call.args[1].shape[2] for call in kernel.call_args_list)
    assert 1 <= scored / batch.lengths["text"].square().sum() < 1.5


@pytest.mark.parametrize("task", ["seq2seq", "causal"])
def test_layers_that_are_compiled_one_by_one_keep_their_graphs_under_static_shapes(task):
    data = make_data(task, count=60, batching=Packed(256, width=128, static_shapes=True))
    model, counter, graphs = make_model(task, "ours", data, layers=1).eval(), CompileCounter(), []
    expected = [model.summed_loss(batch) for batch in data.train_dataloader()]
    model.layers[0].compile(backend=counter, fullgraph=True)
    with free_groups():
        for batch, loss in zip(data.train_dataloader(), expected, strict=True):
            torch.testing.assert_close(model.summed_loss(batch), loss)
            graphs.append(counter.frame_count)
    assert graphs == [1] * max(len(expected), 2)
