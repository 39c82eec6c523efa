"""Each kernel gets rows in its own form, through transformers' own dispatch, and gives what rows give alone."""

from unittest.mock import patch

import pytest
import torch
from torch.nn import functional as F

from benchmarks.stand_ins import kernels_in_plain_torch
from lightning_text_buckets import CausalLMDataModule, FixedSize, Packed, check_packing
from tests.models.cases import make_data, make_model
from tests.models.pretrained import save_tiny, tiny_tokenizer
from tests.models.test_packed import loss_and_gradients
from tests.models.test_shared import Own
from tests.ranks import make_trainer
from tests.toys import sentences

FLASH, FLEX = "flash_attention_2", "flex_attention"


@pytest.fixture(autouse=True)
def _kernels():
    with kernels_in_plain_torch():
        yield


def assert_alike(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("task", "family", "side"),
    [
        ("causal", "llama", "right"),
        ("causal", "gpt2", "right"),
        ("classes", "llama", "left"),
        ("classes", "bert", "right"),
    ],
)
def test_only_a_network_that_looks_ahead_gets_a_mask_of_padding(task, family, side):
    folder = save_tiny(family, causal=task == "causal", tokenizer=tiny_tokenizer(padding_side=side))
    alone, padded = (make_data(task, "ours", 8, tokenizer=folder, batching=FixedSize(rows)) for rows in (1, 8))
    model, (batch,) = make_model(task, family, padded).eval(), padded.train_dataloader()
    expected = loss_and_gradients(model, alone)
    with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as kernel:
        assert_alike(loss_and_gradients(model, padded), expected)
    assert not batch["attention_mask"][:, -1 if side == "right" else 0].all()
    given = kernel.call_args.kwargs
    assert (given["attn_mask"] is None, given["is_causal"]) == (family != "bert",) * 2


def test_places_follow_their_tokens_when_padding_is_moved_to_the_right():
    data = make_data("causal", "gpt2")
    model, (batch,) = make_model("causal", "gpt2", data).eval(), data.predict_dataloader()
    is_real = batch["attention_mask"].bool()
    assert not is_real[:, 0].all()
    expected = model.net(**batch, position_ids=is_real.cumsum(1) - 1 * is_real).logits[is_real]
    assert_alike(model.logits_at(batch, is_real.nonzero(as_tuple=True)), expected)


@pytest.mark.parametrize("kernel", [FLASH, FLEX])
@pytest.mark.parametrize(
    ("task", "family"), [("causal", "mistral"), ("classes", "llama"), ("classes", "bert"), ("tags", "roberta")]
)
def test_packed_rows_are_apart(task, family, kernel):
    alone = make_data(task, family, 12, batching=FixedSize(1))
    expected = loss_and_gradients(make_model(task, family, alone).eval(), alone)
    model = make_model(task, family, alone, attn_implementation=kernel).eval()
    policies = Packed(256, width=32), Packed(256, width=32, static_shapes=True), Packed(256, width=None)
    for policy in policies if kernel == FLASH else policies[:1]:
        assert_alike(loss_and_gradients(model, make_data(task, family, 12, batching=policy)), expected)


@pytest.mark.parametrize("policy", [Packed(1024), Packed(1024, static_shapes=True)])
def test_under_flash_attention_a_decoder_takes_the_batch_as_it_stands(policy):
    packed, padded = make_data("causal", "llama", batching=policy), make_data("causal", "llama")
    net, (batch,) = make_model("causal", "llama", packed, attn_implementation=FLASH).net, packed.train_dataloader()
    assert len(batch["input_ids"]) > 1
    assert_alike(net(**batch).loss, net(**next(iter(padded.train_dataloader()))).loss)


class NamesItsInputs(Own):
    def forward(self, input_ids, position_ids, labels, use_cache):
        return self.net(input_ids, position_ids=position_ids, labels=labels, use_cache=use_cache)

    def training_step(self, batch, batch_idx):
        return self(**batch).loss


@pytest.mark.parametrize("transform", [None, dict])
def test_a_trainer_gives_the_bounds_of_rows_only_to_flash_attention(transform):
    data = make_data("causal", "llama", batching=Packed(1024), transform=transform)
    trained = []
    for module, kernel in (Own, FLASH), (NamesItsInputs, "sdpa"):
        model = module(make_model("causal", "llama", data, attn_implementation=kernel).net)
        make_trainer(max_epochs=1, limit_val_batches=0).fit(model, data)
        trained.append(model.state_dict())
    assert_alike(*trained)


def test_the_check_gives_the_bounds_of_rows_only_to_flash_attention():
    class Strict(NamesItsInputs):
        def forward(self, input_ids, labels, use_cache, position_ids=None, attention_mask=None):
            return self.net(input_ids, attention_mask, position_ids, use_cache=use_cache)

    data = make_data("causal", "llama", batching=Packed(1024))
    (batch,) = data.train_dataloader()
    assert check_packing(Strict(make_model("causal", "llama", data).net), batch) < 1e-5
    assert check_packing(make_model("causal", "llama", data, attn_implementation=FLASH).net, batch) < 1e-5


def sharing_data(family, policy):
    """The rows of a sequence span several of FlexAttention's blocks."""
    starts, ends = sentences(2, longest=60), sentences(24, seed=1, longest=9)
    rows = [{"prompt": f"{starts[at % 2]} {end}", "completion": f" {end}"} for at, end in enumerate(ends)]
    return CausalLMDataModule(rows, tokenizer=f"./tiny-{family}", batching=policy)


@pytest.mark.parametrize(
    ("family", "config"), [("llama", {}), ("mistral", {}), ("gemma2", {"num_hidden_layers": 2, "sliding_window": 5})]
)
def test_flex_attention_gets_a_block_mask_for_shared_prefixes(family, config):
    save_tiny(family, causal=True, **config)
    alone, shared = (
        sharing_data(family, each) for each in (FixedSize(24), Packed(512, width=512, share_prefixes=True))
    )
    expected = loss_and_gradients(make_model("causal", family, alone).eval(), alone)
    assert next(iter(shared.train_dataloader())).shared_lengths.sum() > 128
    assert_alike(
        loss_and_gradients(make_model("causal", family, alone, attn_implementation=FLEX).eval(), shared), expected
    )


def test_what_flash_attention_cannot_keep_apart_is_refused_by_name():
    save_tiny("llama", causal=True)
    for task, family, data, message in (
        ("causal", "llama", sharing_data("llama", Packed(512, share_prefixes=True)), "a row cannot see a beginning"),
        ("seq2seq", "bart", make_data("seq2seq", "bart", batching=Packed(128)), "an encoder-decoder cannot keep"),
    ):
        with pytest.raises(ValueError, match=f"^Under {FLASH}, {message}"):
            loss_and_gradients(make_model(task, family, data, attn_implementation=FLASH), data)
