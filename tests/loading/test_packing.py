import pytest
import torch
from torch.nn import functional as F

from lightning_text_buckets import CausalLMDataModule, ClassificationDataModule, FixedSize, Packed, Seq2SeqDataModule
from lightning_text_buckets.loading.batch import count_tokens
from tests.models.pretrained import SIZES
from tests.toys import labelled, pairs

POLICIES = [
    Packed(128, width=None),
    Packed(128, width=None, static_shapes=True),
    Packed(192, width=48, static_shapes=True),
    Packed(128),
]


def causal(batching, **options):
    return CausalLMDataModule(pairs(25), prompt="source", completion="target", batching=batching, **options)


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
def test_the_gather_is_a_naive_packing(policy):
    alone = list(Seq2SeqDataModule(pairs(25), batching=FixedSize(1, shuffle=False)).train_dataloader())
    for batch in Seq2SeqDataModule(pairs(25), batching=policy).train_dataloader():
        assert list(batch.keys()) == [
            "input_ids",
            "position_ids",
            "labels",
            "decoder_position_ids",
            "decoder_input_ids",
        ]
        for field, keys in ("source", ["input_ids", "position_ids"]), ("target", list(batch.keys())[2:]):
            segments = batch.segment_ids_of(field)
            assert segments.numel() <= policy.max_tokens
            for number, row in enumerate(batch.indices.tolist(), 1):
                for key in keys:
                    length = alone[row].lengths[field].item()
                    expected = torch.arange(length) if "position" in key else alone[row][key][0]
                    assert batch[key][segments == number].tolist() == expected.tolist()
                    assert batch.unpack(batch[key], field)[number - 1, :length].tolist() == expected.tolist()
        assert (batch["labels"] != -100).sum() == batch.num_targets
        assert count_tokens(batch)[1] == batch["input_ids"].numel() + batch["labels"].numel()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_decoder_of_transformers_has_the_loss_and_gradients_of_the_rows_alone(family, attention):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=64, initializer_range=0.5, **SIZES[family])
    net = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()

    def epoch(policy):
        loader = causal(policy).train_dataloader()
        loss = sum(net(**batch).loss * batch.loss_scale for batch in loader) / len(loader)
        return loss, torch.autograd.grad(loss, list(net.parameters()))

    expected = epoch(FixedSize(1))
    for policy in POLICIES:
        torch.testing.assert_close(epoch(policy), expected, atol=1e-5, rtol=1e-5)


def test_a_flat_batch_has_the_keys_and_values_of_transformers_collator():
    flatten = pytest.importorskip("transformers").DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    alone = list(causal(FixedSize(1, shuffle=False)).train_dataloader())
    for batch in causal(Packed(128, width=None)).train_dataloader():
        rows = [{key: alone[row][key][0].tolist() for key in ("input_ids", "labels")} for row in batch.indices]
        torch.testing.assert_close(batch.to("cpu").inputs, {**flatten(rows), "use_cache": False})


def test_the_block_mask_keeps_rows_apart_in_attention():
    batch = next(iter(ClassificationDataModule(labelled(25), batching=Packed(128)).train_dataloader()))
    states = torch.randn(*batch["input_ids"].shape, 4)
    for is_causal in False, True:
        mixed = F.scaled_dot_product_attention(*[states[:, None]] * 3, batch.block_mask(causal=is_causal))[:, 0]
        for own, found, length in zip(batch.unpack(states), batch.unpack(mixed), batch.lengths["text"], strict=True):
            expected = F.scaled_dot_product_attention(*[own[None, :length]] * 3, is_causal=is_causal)
            torch.testing.assert_close(found[:length], expected[0])


@pytest.mark.parametrize("width", [None, "auto"])
@pytest.mark.parametrize("streaming", [False, True])
def test_static_shapes_give_every_tensor_one_shape(width, streaming):
    rows = [row | {"w": 2} for row in labelled(40)] + [{"text": "w1 " * 70, "label": "a", "w": 1}]
    ClassificationDataModule(rows).tokenizers["text"].save("words.json")
    options = {"classes": list("abc"), "tokenizer": "words.json", "streaming": streaming, "buffer_size": 16}
    policy = Packed(128, width=width, static_shapes=True)
    batches = list(
        ClassificationDataModule(rows, weight="w", batching=policy, max_length=128, **options).train_dataloader()
    )
    shapes = {tuple(getattr(each, "shape", each) for each in (*batch.values(), batch.weights)) for batch in batches}
    assert len(shapes) == 1 < len(batches)
    assert all(batch["labels"][batch.num_rows :].eq(-100).all() for batch in batches)


def test_reduce_gives_each_packed_label_the_weight_of_its_row():
    rows = [row | {"w": number} for number, row in enumerate(pairs(25))]
    for batch in Seq2SeqDataModule(rows, weight="w", batching=Packed(128)).train_dataloader():
        expected = (batch.indices * batch.lengths["target"]).sum()
        assert batch.weighted_sum(torch.ones(batch["labels"].shape)) == expected
        assert batch.weighted_sum(torch.ones(batch.num_rows)) == expected


def test_reduce_tells_rows_from_labels_in_a_stream_with_static_shapes():
    causal(None).tokenizers["text"].save("words.json")
    data = causal(Packed(128, width=64, static_shapes=True), streaming=True, tokenizer="words.json")
    for batch in data.train_dataloader():
        by_row = torch.arange(len(batch.row_mask)) + 1.0
        assert batch.weighted_sum(by_row) == batch.segment_ids[batch["labels"] != -100].sum()


def test_evaluation_is_padded_unless_it_is_asked_for_and_generates_nothing():
    rows = [text | pair for text, pair in zip(labelled(9), pairs(9), strict=True)]

    def packed(module, **options):
        data = module(rows, rows, None, rows, batching=Packed(128), **options)
        return [next(iter(each)).packed for each in (data.val_dataloader(), data.predict_dataloader())]

    assert packed(ClassificationDataModule) == packed(Seq2SeqDataModule, eval_batching=Packed(128)) == [False, False]
    assert packed(ClassificationDataModule, eval_batching=Packed(128)) == [True, False]
