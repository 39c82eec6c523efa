"""What was trained under LoRA comes back from a small checkpoint, a merged export and a folder of adapters."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import WeightAveraging

from lightning_text_buckets import BudgetFinder, LRFinder, MaxTokens, Predictor, models
from tests.models.cases import make_data, make_model
from tests.models.pretrained import VOCABULARY, save_tiny, tiny_tokenizer
from tests.ranks import make_trainer, on_ranks

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
TIED = {"tie_word_embeddings": True}
IDS = torch.tensor([[5, 9, 6, 30, 7, 1]])
AUTO = {"causal": "CausalLM", "classes": "SequenceClassification", "seq2seq": "Seq2SeqLM"}


def logits(net):
    inputs = {"decoder_input_ids": IDS} if net.config.is_encoder_decoder else {}
    return net.eval()(input_ids=IDS, **inputs).logits.detach()


def trained(task, family, config=None, data=None, **options):
    data = data or make_data(task, family, 8, config=config)
    model, trainer = make_model(task, family, data, lr=0.05, **options), make_trainer(max_epochs=2, limit_val_batches=0)
    before = logits(model.net)
    model.train()
    trainer.fit(model, data)
    assert not torch.allclose(logits(model.net), before, atol=1e-2)
    trainer.save_checkpoint("model.ckpt")
    return model, data


def check_all_forms(model, task, data):
    expected = logits(model.net)
    loaded = models.HuggingFaceModel.load_from_checkpoint("model.ckpt", weights_only=True)
    assert torch.equal(logits(loaded.net), expected)
    model.save_pretrained("model")
    model.save_adapter("adapter")
    width = {"num_labels": len(model.classes)} if model.classes else {}
    for net in (
        model.net,
        getattr(transformers, f"AutoModelFor{AUTO[task]}").from_pretrained("model"),
        getattr(peft, f"AutoPeftModelFor{AUTO[task]}").from_pretrained("adapter", **width),
        models.HuggingFaceModel.from_data(data, "adapter").net,
    ):
        torch.testing.assert_close(logits(net), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("task", "family", "lora"),
    [
        ("causal", "llama", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("causal", "llama", {"target_modules": ["lm_head"], "init_lora_weights": "gaussian"}),
        ("causal", "llama", {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
        ("causal", "llama", {"trainable_token_indices": [5, 6], "use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        ("causal", "llama", {"use_dora": True, "exclude_modules": ["v_proj"], "init_lora_weights": "olora", "r": 2}),
        ("causal", "llama", {"init_lora_weights": "pissa_niter_2", "r": 2, "alpha_pattern": {"q_proj": 2}}),
        ("causal", "gpt2", {"lora_bias": True, "bias": "all", "lora_dropout": 0.1}),
        ("causal", "mixtral", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("causal", "qwen2_moe", {"target_modules": "all-linear"}),
        ("causal", "gemma3", {"target_modules": ["embed_tokens", "o_proj"]}),
        ("classes", "bert", {"target_modules": ["dense", "word_embeddings"], "bias": "lora_only"}),
        ("classes", "roberta", {"init_lora_weights": "orthogonal"}),
        ("seq2seq", "m2m_100", True),
    ],
    ids=str,
)
def test_each_option_gives_the_logits_that_were_trained(task, family, lora):
    model, data = trained(task, family, TIED, lora=lora)
    check_all_forms(model, task, data)


@pytest.mark.parametrize(
    "lora", [True, {"trainable_token_indices": [44]}, {"target_modules": ["embed_tokens"]}], ids=str
)
def test_added_tokens_come_back_too(lora):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["new"])
    model, data = trained(
        "causal", "llama", data=make_data("causal", "llama", 8, config=TIED, tokenizer=tokenizer), lora=lora
    )
    assert logits(model.net).shape[-1] == len(VOCABULARY) + 1
    check_all_forms(model, "causal", data)


@pytest.mark.parametrize(
    ("task", "family", "lora", "message"),
    [
        ("seq2seq", "m2m_100", {"target_modules": ["lm_head"]}, "share its weights"),
        ("seq2seq", "t5", {"trainable_token_indices": [5]}, "share its weights"),
        ("classes", "bert", {"target_modules": ["classifier"]}, "trained whole"),
        ("causal", "llama", {"layer_replication": [[0, 1], [0, 1]]}, "may not set layer_replication"),
        ("causal", "llama", {"init_lora_weights": "eva"}, "may not set init_lora_weights"),
        ("causal", "llama", {"rank": 2}, "no option of peft"),
    ],
)
def test_an_option_that_cannot_be_exported_is_refused_at_once(task, family, lora, message):
    with pytest.raises(ValueError, match=message):
        make_model(task, family, make_data(task, family, 4), lora=lora)


def adapted(model):
    return {name.partition(".lora_")[0] for name, _ in model.named_parameters() if ".lora_" in name}


@pytest.mark.parametrize(("family", "spared"), [("qwen2_moe", "expert_gate"), ("gemma3", "vision_tower")])
def test_routers_and_towers_get_no_adapters_unless_the_run_began_with_them(family, spared):
    data = make_data("causal", family, 4)
    model = make_model("causal", family, data, lora=True)
    assert not any(spared in name for name in adapted(model))
    earlier = {key: value for key, value in model.hparams.architecture.items() if key not in ("base", "lora_spares")}
    began = make_model("causal", family, data, lora=True, architecture=earlier)
    assert any(spared in name for name in adapted(began))
    model.on_load_checkpoint({"hyper_parameters": {"architecture": earlier}})
    assert list(model.state_dict()) == list(began.state_dict())


def test_layers_to_transform_chooses_among_the_default_targets():
    data = make_data("causal", "llama", 4, config={"num_hidden_layers": 2})
    names = adapted(make_model("causal", "llama", data, lora={"layers_to_transform": [1]}))
    assert [".layers.1." in name for name in names] == [True] * 7


def test_a_checkpoint_holds_the_trained_weights_and_finds_its_base(monkeypatch):
    model, data = trained("classes", "bert", lora=True)
    weights = torch.load("model.ckpt", weights_only=True)["state_dict"]
    assert weights.keys() == {name for name, each in model.named_parameters() if each.requires_grad} | {
        "base_fingerprint"
    }
    expected = Predictor(model, data).predict(["w1 w2"], scores=True)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert Predictor.from_checkpoint("../model.ckpt").predict(["w1 w2"], scores=True) == expected
    shutil.move("../tiny-bert", "moved")
    with pytest.raises(OSError, match=r"only the trained weights.*name="):
        Predictor.from_checkpoint("../model.ckpt")
    assert Predictor.from_checkpoint("../model.ckpt", name="moved").predict(["w1 w2"], scores=True) == expected
    assert Predictor.from_checkpoint("../model.ckpt", name="moved", dtype="bfloat16").model.net.dtype == torch.bfloat16


def test_a_base_that_has_changed_is_refused():
    _, data = trained("causal", "llama", lora=True)
    with pytest.raises(ValueError, match="another lora="):
        make_trainer().test(
            make_model("causal", "llama", data, lora={"target_modules": ["q_proj"]}), data, "model.ckpt"
        )
    base = transformers.AutoModelForCausalLM.from_pretrained("tiny-llama")
    base.model.norm.weight.data[3] += 0.1
    base.save_pretrained("changed")
    shutil.copy("changed/model.safetensors", "tiny-llama")
    with pytest.raises(ValueError, match="no longer has the others"):
        models.HuggingFaceModel.load_from_checkpoint("model.ckpt")
    with pytest.raises(ValueError, match="no longer has the others"):
        make_trainer(max_epochs=4).fit(make_model("causal", "llama", data, lora=True), data, ckpt_path="model.ckpt")


def test_a_frozen_weight_that_was_changed_is_kept():
    data, trainer = make_data("causal", "llama", 4), make_trainer(max_steps=1, limit_val_batches=0)
    model = make_model("causal", "llama", data, lora=True)
    model.net.model.norm.weight.data += 1
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    check_all_forms(model, "causal", data)


def resumed_and_whole():
    found = []
    for stops in (3, 8), (8,):
        for steps, checkpoint in zip(stops, (None, "model.ckpt"), strict=False):
            data = make_data("causal", tokenizer="./tiny-llama", batching=MaxTokens(64))
            options = {"dtype": "bfloat16", "gradient_checkpointing": True, "lr": 0.01}
            schedule = {"class": f"{models.ConstantSchedule.__module__}.ConstantSchedule", "options": {"warmup": 2}}
            model = make_model("causal", "llama", data, lora=True, scheduler=schedule, **options)
            trainer = make_trainer(max_steps=steps, limit_val_batches=0)
            trainer.fit(model, data, ckpt_path=checkpoint, weights_only=True)
            trainer.save_checkpoint("model.ckpt")
        found.append(torch.cat([each.detach().float().flatten() for each in model.parameters()]).tolist())
    return found


def test_a_run_with_averaged_weights_resumes():
    data = make_data("causal", "llama", 4)
    for epochs, checkpoint in (1, None), (2, "model.ckpt"):
        trainer = make_trainer(max_epochs=epochs, limit_val_batches=0, callbacks=[WeightAveraging()])
        trainer.fit(make_model("causal", "llama", data, lora=True), data, ckpt_path=checkpoint)
        trainer.save_checkpoint("model.ckpt")
    assert trainer.global_step == 2


@pytest.mark.ranks
def test_a_run_resumes_exactly_under_ddp():
    save_tiny("llama", causal=True, **TIED)
    first, second = on_ranks(2, resumed_and_whole)
    assert first[0] == first[1] == second[0]


def test_the_finders_leave_the_base_as_it_was():
    data = make_data("causal", "llama", 8)
    model = make_model("causal", "llama", data, lora=True, dtype="bfloat16", gradient_checkpointing=True)
    trainer = make_trainer(max_steps=1, limit_val_batches=0, callbacks=[BudgetFinder(), LRFinder(num_steps=10)])
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    assert all("lora_" in name or name == "base_fingerprint" for name in torch.load("model.ckpt")["state_dict"])


@pytest.mark.parametrize(
    ("task", "family", "options"),
    [
        ("causal", "llama", {"task_type": "CAUSAL_LM", "modules_to_save": ["lm_head"]}),
        ("classes", "roberta", {"task_type": "SEQ_CLS", "target_modules": ["dense"]}),
    ],
)
def test_adapters_that_peft_wrote_are_a_model(task, family, options):
    data = make_data(task, family, 8, config=TIED)
    width = {"num_labels": data.num_classes} if task == "classes" else {}
    base = getattr(transformers, f"AutoModelFor{AUTO[task]}").from_pretrained(f"./tiny-{family}", **width)
    theirs = peft.get_peft_model(base, peft.LoraConfig(**options))
    for each in theirs.parameters():
        each.data += torch.randn_like(each) * each.requires_grad
    theirs.save_pretrained("theirs")
    model = models.HuggingFaceModel.from_data(data, "theirs", head_classes=getattr(data, "classes", None))
    torch.testing.assert_close(logits(model.net), logits(theirs))
    trainer = make_trainer(max_steps=2, limit_val_batches=0)
    trainer.fit(model.train(), data)
    trainer.save_checkpoint("model.ckpt")
    check_all_forms(model, task, data)
    with pytest.raises(ValueError, match="leave out lora="):
        models.HuggingFaceModel("theirs", task=model.objective.name, lora={"r": 2})


def test_a_folder_of_adapters_imports_nothing():
    model, data = trained("causal", "llama", lora=True)
    model.save_adapter("adapter")
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"megatron_config": {"a": 1}, "megatron_core": "this"}))
    with pytest.raises(ValueError, match="may not set megatron"):
        models.HuggingFaceModel.from_data(data, "adapter")
