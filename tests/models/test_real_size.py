"""What a model needs at a real size: half precision, checkpointed layers, options for loading, experts and towers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lightning_text_buckets import MaxTokens, Packed, Predictor, models
from tests.models.cases import make_data, make_model
from tests.models.pretrained import save_tiny, tiny_tokenizer
from tests.ranks import make_trainer, on_ranks

transformers = pytest.importorskip("transformers")


def fit(model, data, **options):
    trainer = make_trainer(**{"max_steps": 1, "limit_val_batches": 0} | options)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    return trainer


def gradients(model, batch):
    model.zero_grad()
    model.log = lambda *_, **__: None
    (loss := model.training_step(batch, 0)).backward()
    return loss.detach(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize(("task", "family"), [("causal", "llama"), ("classes", "bert")])
@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "32-true"), (None, "bf16-true")])
def test_frozen_weights_are_in_bfloat16_and_trained_ones_in_float32(task, family, dtype, precision):
    data = make_data(task, family, 8, batching=Packed(128))
    model = make_model(task, family, data, lora=True, dtype=dtype)
    frequencies = {name: each.clone() for name, each in model.named_buffers() if "inv_freq" in name}
    fit(model, data, precision=precision)
    assert {(each.requires_grad, each.dtype) for each in model.parameters()} == {
        (False, torch.bfloat16),
        (True, torch.float32),
    }
    assert all(torch.equal(model.get_buffer(name), each) for name, each in frequencies.items())
    assert not any("base_layer" in name for name in torch.load("model.ckpt")["state_dict"])
    assert models.HuggingFaceModel.load_from_checkpoint("model.ckpt").net.dtype == (dtype or torch.float32)


def test_weights_that_would_be_trained_in_float16_are_refused():
    data = make_data("causal", "llama", 4)
    with pytest.raises(ValueError, match="dtype='bfloat16'"):
        fit(make_model("causal", "llama", data, dtype="float16"), data)
    with pytest.raises(ValueError, match="dtype must be one of"):
        make_model("causal", "llama", data, dtype="int8")


@pytest.mark.parametrize(("task", "family"), [("causal", "mixtral"), ("classes", "bert"), ("seq2seq", "t5")])
def test_checkpointed_layers_run_twice_and_give_the_same_gradients(task, family):
    data, found, calls = make_data(task, family, 8, batching=Packed(128)), [], []
    batch = next(iter(data.train_dataloader()))
    for is_checkpointed in False, True:
        model = make_model(task, family, data, lora=True, gradient_checkpointing=is_checkpointed)
        model.summed_loss(batch)  # which checks the packing
        first = next(part for name, part in model.named_modules() if name.endswith("lora_A.default"))
        first.register_forward_pre_hook(lambda *_, key=is_checkpointed: calls.append(key))
        found.append(gradients(model, batch))
    torch.testing.assert_close(*found)
    assert calls == [False, True, True]


def test_options_reach_from_pretrained_and_a_token_is_not_kept():
    data, options = make_data("causal", "llama", 4), {"attention_dropout": 0.25, "token": "hf_secret"}
    model = make_model("causal", "llama", data, lora=True, pretrained_options=options)
    fit(model, data)
    model.save_adapter("adapter")
    assert not any(b"hf_secret" in file.read_bytes() for file in (Path("model.ckpt"), *Path("adapter").iterdir()))
    assert "hf_secret" not in repr(model.hparams_initial)
    for each in model, type(model).load_from_checkpoint("model.ckpt"), type(model).from_data(data, "adapter"):
        assert each.net.config.attention_dropout == 0.25


@pytest.mark.parametrize("options", [{"trust_remote_code": True}, {"cache_dir": "elsewhere"}, {"token": "theirs"}])
def test_a_checkpoint_cannot_set_unsafe_options(options, monkeypatch):
    data, auto, calls = make_data("causal", "llama", 4), transformers.AutoModelForCausalLM, []
    fit(make_model("causal", "llama", data, lora=True), data)
    checkpoint, load = torch.load("model.ckpt"), auto.from_pretrained
    checkpoint["hyper_parameters"]["architecture"]["options"] = options
    checkpoint["hyper_parameters"]["pretrained_options"] = options
    torch.save(checkpoint, "model.ckpt")
    monkeypatch.setattr(auto, "from_pretrained", lambda name, **given: calls.append(given) or load(name, **given))
    models.HuggingFaceModel.load_from_checkpoint("model.ckpt")
    assert not any(map(calls[0].get, options))
    with pytest.raises(ValueError, match="pretrained_options"):
        Predictor.from_checkpoint("model.ckpt")


@pytest.mark.parametrize("lora", [None, True])
def test_a_ready_network_is_trained_and_comes_back(lora):
    data = make_data("causal", "llama", 4)
    net = transformers.AutoModelForCausalLM.from_pretrained("./tiny-llama")
    net.model.norm.weight.data += 1
    model = models.HuggingFaceModel.from_data(data, net, lora=lora)
    fit(model, data)
    assert model.net is net
    loaded = models.HuggingFaceModel.load_from_checkpoint("model.ckpt", weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="AutoModelForCausalLM makes, got a LlamaModel"):
        models.HuggingFaceModel.from_data(data, transformers.AutoModel.from_pretrained("./tiny-llama"))


def test_a_network_of_the_users_class_is_not_rebuilt_as_another():
    class Own(transformers.LlamaForCausalLM):
        pass

    data = make_data("causal", "llama", 4)
    fit(model := models.HuggingFaceModel.from_data(data, Own.from_pretrained("./tiny-llama")), data)
    with pytest.raises(ValueError, match="Pass one as name="):
        models.HuggingFaceModel.load_from_checkpoint("model.ckpt")
    loaded = models.HuggingFaceModel.load_from_checkpoint("model.ckpt", name=Own(model.net.config))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(("dtype", "expected"), [(None, torch.bfloat16), ("float32", torch.float32)])
def test_the_export_keeps_the_models_own_settings_and_adds_ours(dtype, expected):
    folder = save_tiny("llama", causal=True, dtype="bfloat16", tokenizer=tiny_tokenizer(model_max_length=8192))
    own = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "eos_token_id": [2, 3], "max_new_tokens": 2048}
    transformers.GenerationConfig(**own).save_pretrained(folder)
    data = make_data("causal", tokenizer=folder, max_length=512)
    model = make_model("causal", "llama", data, dtype=dtype, generation={"no_repeat_ngram_size": 3})
    fit(model, data)
    models.HuggingFaceModel.load_from_checkpoint("model.ckpt").save_pretrained("model")
    assert {each.dtype for each in load_file("model/model.safetensors").values()} == {expected}
    assert transformers.AutoConfig.from_pretrained("model").dtype == expected
    assert transformers.AutoTokenizer.from_pretrained("model").model_max_length == 8192
    exported = json.loads(Path("model/generation_config.json").read_text())
    assert exported.items() >= (own | {"no_repeat_ngram_size": 3, "eos_token_id": [2, 3, 1]}).items()
    assert model.net.dtype == torch.float32


def test_experts_get_the_loss_of_transformers_with_its_balancing_part_however_rows_are_padded():
    padded = make_data("causal", "mixtral", 8)
    model, (batch,) = make_model("causal", "mixtral", padded), padded.train_dataloader()
    expected = model.net(**batch, output_router_logits=True)
    expected.loss.backward()
    theirs = {name: each.grad.clone() for name, each in model.named_parameters()}
    assert expected.aux_loss > 1
    for policy in MaxTokens(4096), Packed(1024, width=128, static_shapes=True):
        (batch,) = make_data("causal", "mixtral", 8, batching=policy).train_dataloader()
        torch.testing.assert_close(gradients(model, batch), (expected.loss.detach(), theirs))


@pytest.mark.parametrize("policy", [MaxTokens(4096), Packed(1024, width=128)])
def test_a_classifier_balances_its_experts_too(policy):
    padded = make_data("classes", "mixtral", 8)
    model, (batch,) = make_model("classes", "mixtral", padded), padded.train_dataloader()
    routers = model.net.base_model(batch["input_ids"], batch["attention_mask"], output_router_logits=True).router_logits
    balancing = transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func
    expected = model.net(**batch).loss + 0.5 * balancing(routers, 4, 2, batch["attention_mask"])
    (batch,) = make_data("classes", "mixtral", 8, batching=policy).train_dataloader()
    torch.testing.assert_close(gradients(model, batch)[0], expected.detach())


UNUSED = [
    ("causal", "gemma3", None),
    ("seq2seq", "m2m_100", None),
    ("classes", "xlnet", None),
    ("causal", "llama", True),
]


def train_each():
    found = []
    for task, family, lora in UNUSED:
        data = make_data(task, tokenizer=f"./tiny-{family}", batching=MaxTokens(64))
        model = make_model(task, family, data, lora=lora, gradient_checkpointing=family != "xlnet")
        torch.seed()  # so that the ranks drop other layers
        trainer = make_trainer(max_steps=3, limit_val_batches=0)
        trainer.fit(model, data)
        weights = torch.cat([each.detach().flatten() for each in model.parameters()]).tolist()
        found.append((trainer.strategy._ddp_kwargs.get("find_unused_parameters"), weights))
    return found


@pytest.mark.ranks
def test_ddp_looks_for_weights_without_a_gradient_where_there_can_be_any():
    for task, family, _ in UNUSED:
        save_tiny(family, causal=task == "causal", **{"encoder_layerdrop": 0.5} if family == "m2m_100" else {})
    first, second = on_ranks(2, train_each)
    assert first == second
    assert [searches for searches, _ in first] == [True, True, True, None]
