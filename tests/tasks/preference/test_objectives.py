"""DPO and reward models under a real Trainer, against each answer run alone."""

import json
import os
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.nn import functional as F

from lightning_text_buckets import (
    BudgetFinder,
    FixedSize,
    LRFinder,
    MaxTokens,
    Mix,
    Packed,
    Predictor,
    PreferenceDataModule,
)
from lightning_text_buckets.models import HuggingFaceModel, TransformerDecoder
from lightning_text_buckets.models.dropout import remove_dropout
from lightning_text_buckets.tasks.preference.objective import DPO
from tests.cli.running import checkpoint_in, ltb, metrics_in
from tests.models.pretrained import save_tiny, tiny_tokenizer
from tests.models.test_sharded import parallel_trainer, sharded
from tests.ranks import make_trainer, on_ranks

transformers = pytest.importorskip("transformers")


def pairs(count, seed=0, longest=8):
    """The chosen answers have the low words. Some answers begin alike."""
    rng = random.Random(seed)

    def words(first, last):
        return "".join(f" w{rng.randrange(first, last)}" for _ in range(rng.randint(1, longest)))

    return [
        {"prompt": words(0, 40), "chosen": common + words(0, 20), "rejected": common + words(20, 40), "w": row % 3 + 1}
        for row in range(count)
        for common in [" w7" * (row % 3)]
    ]


def pair_data(*splits, **options):
    return PreferenceDataModule(*splits, **{"tokenizer": tiny_tokenizer(), "batching": MaxTokens(64)} | options)


def alone(net, pair):
    """Of each answer, its log-probability or its score."""
    tokenizer, found = tiny_tokenizer(), []
    for name in "chosen", "rejected":
        ids = torch.tensor([tokenizer(pair["prompt"] + pair[name])["input_ids"]])
        logits, first = net(input_ids=ids).logits[0], len(pair["prompt"].split())
        is_score = logits.ndim == 1
        found.append(
            logits[0] if is_score else -F.cross_entropy(logits[first - 1 : -1], ids[0, first:], reduction="sum")
        )
    return torch.stack(found)


def margins_of(net, reference, rows, beta=0.1):
    rewards = torch.stack([alone(net, pair) for pair in rows])
    if reference is not None:
        rewards = beta * (rewards - torch.stack([alone(reference, pair) for pair in rows]).detach())
    return rewards[:, 0] - rewards[:, 1]


def loaded(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name)


def gradient_of(net):
    return torch.cat([each.grad.flatten() for each in net.parameters() if each.grad is not None])


@pytest.fixture
def measured(monkeypatch):
    """The rows of each batch that a reference measures."""
    rows, measure = [], DPO.measure

    def noting(self, net, batch):
        if not (net.training or (net._trainer and net.trainer.evaluating)):
            rows.extend(batch.indices.tolist())
        return measure(self, net, batch)

    monkeypatch.setattr(DPO, "measure", noting)
    return rows


@pytest.mark.parametrize(
    ("objective", "family", "options"),
    [
        ("dpo", "llama", {"longest": 250}),  # long enough for attention by branch
        ("dpo", "llama", {"longest": 250, "gradient_checkpointing": True, "batching": Packed(8192)}),
        ("dpo", "gpt2", {"label_smoothing": 0.2, "batching": Packed(256, width=64, static_shapes=True)}),
        ("dpo", "mistral", {}),
        ("dpo", "llama", {"attn_implementation": "eager"}),
        ("dpo", "mamba", {"shares": False}),
        ("reward", "gpt2", {"longest": 250}),
        ("reward", "llama", {"share_prompts": False, "shares": False}),
        ("reward", "bert", {"shares": False}),
    ],
)
def test_loss_gradient_and_logs_are_those_of_each_answer_alone(objective, family, options):
    options, is_dpo, found = dict(options), objective == "dpo", {}
    rows, shares = pairs(5, longest=options.pop("longest", 8)), options.pop("shares", True)
    name = save_tiny(family, causal=True) if is_dpo else save_tiny(family, head=["score"], pad_token_id=0)
    data = pair_data(rows, weight="w", batching=options.pop("batching", FixedSize(5)))
    model = HuggingFaceModel.from_data(data, name, objective=objective, **options | ({"beta": 0.3} if is_dpo else {}))
    expected = type(model.net).from_pretrained(name)
    for each in expected.parameters():
        each.data += 0.02 * torch.randn_like(each)

    def count(layer, inputs, output):
        found["tokens"] = inputs[0].numel()

    model.net.get_input_embeddings().register_forward_hook(count)
    watch = pl.callbacks.LambdaCallback(
        on_train_batch_start=lambda *_: model.net.load_state_dict(expected.state_dict()),
        on_after_backward=lambda *_: found.update(gradient=gradient_of(model.net)),
    )
    trainer = make_trainer(max_epochs=1, callbacks=watch)
    trainer.fit(model, data)

    margins, smoothing = (
        margins_of(expected, loaded(name) if is_dpo else None, rows, 0.3),
        options.get("label_smoothing", 0),
    )
    shares_of_weight = F.normalize(torch.tensor([float(row["w"]) for row in rows]), 1, 0)
    loss = -((1 - smoothing) * F.logsigmoid(margins) + smoothing * F.logsigmoid(-margins)) @ shares_of_weight
    loss.backward()
    assert (found["gradient"] - gradient_of(expected)).norm() < 1e-4 * gradient_of(expected).norm()
    logs = {"loss": loss, "margin": margins @ shares_of_weight, "accuracy": (margins > 0).float() @ shares_of_weight}
    for key, value in logs.items():
        assert trainer.callback_metrics[f"train/{key}"].item() == pytest.approx(value.item(), abs=1e-4), key
    separate = sum(len((row["prompt"] * 2 + row["chosen"] + row["rejected"]).split()) + 2 for row in rows)
    if family != "mistral" and "attn_implementation" not in options:  # those have a sequence for each pair
        assert (found["tokens"] < separate) == shares


def test_a_step_equals_trls():
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows, name = (
        [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in pairs(4)],
        save_tiny("llama", causal=True),
    )
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = None  # or TRL would put an end token after the prompt
    data = pair_data(rows, rows)
    model = HuggingFaceModel.from_data(data, name, lr=0.02)
    trainer = make_trainer(max_epochs=2)
    trainer.fit(model, data)
    model.save_pretrained("trained")
    config = trl.DPOConfig("trl", use_cpu=True, report_to="none", bf16=False, gradient_checkpointing=False)
    options = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    peer = trl.DPOTrainer(loaded("trained"), loaded(name), config, **options)
    loss = peer.compute_loss(peer.model, peer.data_collator(list(peer.train_dataset))).item()
    assert loss < 0.6
    assert trainer.callback_metrics["val/loss"].item() == pytest.approx(loss, abs=1e-5)


def fit(name, checkpoint=None, *, lora=None, **limits):
    data = pair_data(Mix({"a": pairs(9), "b": pairs(4, 1)}, weights=[1, 1]), pairs(5, 2), batching=MaxTokens(40))
    pl.seed_everything(0)
    model = HuggingFaceModel.from_data(data, name, lr=0.02, lora=lora, scheduler=torch.optim.lr_scheduler.ConstantLR)
    trainer = make_trainer(**limits)
    trainer.fit(model, data, ckpt_path=checkpoint, weights_only=True)
    trainer.save_checkpoint("last.ckpt", weights_only=False)
    return model, {key: each.item() for key, each in trainer.callback_metrics.items() if "val" in key}


@pytest.mark.parametrize("lora", [None, True])
def test_the_reference_is_measured_once_cached_by_its_weights_and_kept_by_a_resume(lora, measured):
    name = save_tiny("llama", causal=True)
    _, unbroken = fit(name, lora=lora, max_epochs=3, num_sanity_val_steps=0)
    assert (len(measured), unbroken["val/margin"] != 0) == (9 + 4 + 5, True)
    fit(name, max_steps=1)
    fit(name, lora=lora, max_steps=2)
    shutil.rmtree(os.environ["LTB_CACHE_DIR"])
    assert fit(name, "last.ckpt", lora=lora, max_epochs=3)[1] == unbroken
    assert len(measured) == 18

    model, _ = fit(name, max_steps=2, num_sanity_val_steps=0)
    model.save_pretrained("trained")
    data, trainer = pair_data(pairs(9) + pairs(4, 1), batching=FixedSize(13)), make_trainer(max_steps=1)
    trainer.fit(model, data)  # a new fit, whose reference is the trained model
    assert trainer.callback_metrics["train/margin"].item() == pytest.approx(0, abs=1e-5)


def fit_and_count(name):
    rows, measure = [], DPO.measure
    DPO.measure = lambda self, net, batch: (
        net.trainer.training and not net.training and rows.extend(batch.indices.tolist()),
        measure(self, net, batch),
    )[1]
    model, metrics = fit(name, max_epochs=1, num_sanity_val_steps=0)
    model.save_pretrained("trained")
    return len(rows), metrics


def fit_whole_and_sharded(name):
    whole, found = fit_and_count(name), []
    for make in parallel_trainer, make_trainer:
        data = pair_data(pairs(5, 3), pairs(3, 4), batching=FixedSize(1), cache_dir=f"cache {len(found)}")
        trainer = make(max_epochs=1)
        trainer.fit(sharded(HuggingFaceModel, "net").from_data(data, name), data)
        found.append(trainer.callback_metrics["val/margin"].item())
    assert found[0] == pytest.approx(found[1], abs=1e-5)
    assert abs(found[0]) > 1e-4
    return whole


@pytest.mark.ranks
def test_ranks_share_the_references_pass_and_log_the_metrics_of_one_process():
    name = save_tiny("llama", causal=True)
    counts, (first, *others) = zip(*on_ranks(2, fit_whole_and_sharded, name), strict=True)
    assert sum(counts) == 18 > max(counts)
    margins = margins_of(loaded("trained"), loaded(name), pairs(5, 2)).detach()
    expected = {"loss": -F.logsigmoid(margins), "accuracy": (margins > 0).float(), "margin": margins}
    assert first == pytest.approx({f"val/{key}": each.mean().item() for key, each in expected.items()}, abs=1e-5)
    assert others == [first]


def test_new_pairs_are_scored_against_the_first_weights_or_not_at_all():
    name = save_tiny("llama", causal=True)
    fit(name, max_epochs=1)[0].save_pretrained("trained")

    def margin(model, seed):
        found = make_trainer().test(model, pair_data(test=pairs(4, seed)), verbose=False)[0]["test/margin"]
        return found - margins_of(loaded("trained"), loaded("first"), pairs(4, seed)).mean().item()

    shutil.copytree(name, "first")
    assert margin(HuggingFaceModel.load_from_checkpoint("last.ckpt"), 3) == pytest.approx(0, abs=1e-5)
    shutil.copytree("trained", name, dirs_exist_ok=True)
    for model in HuggingFaceModel.load_from_checkpoint("last.ckpt"), HuggingFaceModel("trained", objective="dpo"):
        with pytest.raises(ValueError, match="as reference="):
            margin(model, 4)
    assert margin(HuggingFaceModel("trained", objective=DPO(reference="first")), 4) == pytest.approx(0, abs=1e-5)


def test_a_model_with_nothing_to_train_on_is_not_scored_against_itself():
    data = pair_data(test=pairs(4))
    with pytest.raises(ValueError, match="as reference="):
        make_trainer().test(HuggingFaceModel.from_data(data, save_tiny("llama", causal=True)), data)


def first_margin(model):
    trainer = make_trainer(max_steps=1)
    trainer.fit(model, pair_data(pairs(4), batching=FixedSize(4)))
    return trainer.callback_metrics["train/margin"].item()


@dataclass(frozen=True)
class Shifted(DPO):
    shift: float = 0.0

    def measure(self, net, batch):
        return super().measure(net, batch) + self.shift


def test_the_cached_reference_follows_all_that_decides_it_but_not_beta(measured):
    name, data = save_tiny("llama", causal=True), pair_data(pairs(4))
    for objective in Shifted(), Shifted(beta=0.5), Shifted(shift=1.0):
        assert first_margin(HuggingFaceModel.from_data(data, name, objective=objective)) == pytest.approx(0, abs=1e-5)
    assert len(measured) == 8
    model = HuggingFaceModel.from_data(data, name, lora={"target_modules": ["embed_tokens"]}, lr=0.1)
    for _ in range(2):  # the second fit begins with trained adapters
        assert first_margin(model) == pytest.approx(0, abs=1e-5)


@pytest.mark.ranks
def test_the_command_scores_dpo_after_spawned_ranks_have_trained_it():
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs(4))))
    files = "data=preference", "data.train=pairs.jsonl", "data.test=pairs.jsonl"
    spawn = "trainer.strategy={_target_: pytorch_lightning.strategies.DDPStrategy, start_method: forkserver}"
    model = f"model.name={save_tiny('llama', causal=True)}", "model.lr=0.02"
    ltb("train", *files, *model, spawn, "trainer.accelerator=cpu", "trainer.max_epochs=2", "hydra.run.dir=run")
    expected = margins_of(loaded("run/model"), loaded("tiny-llama"), pairs(4)).mean().item()
    assert metrics_in("run")["test/margin"] == pytest.approx(expected, abs=1e-4) != 0


def test_an_encoder_is_refused_since_it_would_see_the_tokens_that_it_predicts():
    data, name = pair_data(pairs(4)), save_tiny("bert", causal=True)
    with pytest.raises(ValueError, match="is an encoder"):
        HuggingFaceModel.from_data(data, name)
    HuggingFaceModel.from_data(data, name, pretrained_options={"is_decoder": True})


def test_the_finders_and_bare_loaders_share_one_reference(measured):
    name, data = save_tiny("llama", causal=True), pair_data(pairs(12))
    finder = LRFinder(num_steps=10, apply=False)
    make_trainer(max_epochs=1, callbacks=[BudgetFinder(), finder]).fit(HuggingFaceModel.from_data(data, name), data)
    assert sorted(measured) == list(range(12))
    assert finder.suggestion <= 1e-5
    trainer = make_trainer(max_steps=1)
    trainer.fit(HuggingFaceModel.from_data(data, name), data.train_dataloader())
    assert trainer.callback_metrics["train/loss"].item() == pytest.approx(0.693147, abs=1e-5)
    assert len(measured) == 12


def test_a_model_that_cannot_share_a_prompt_names_the_way_on():
    data = pair_data(pairs(4))
    model = HuggingFaceModel.from_data(data, save_tiny("llama", causal=True))
    model.net.model.norm.register_forward_hook(lambda layer, inputs, states: states.cumsum(1))  # as if recurrent
    with pytest.raises(ValueError, match="share_prompts=False"):
        make_trainer(max_steps=1).fit(model, data)


def test_a_stream_trains_a_reward_model_and_what_cannot_work_is_refused():
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs(40))))
    name, data = save_tiny("llama", causal=True), pair_data("pairs.jsonl", pairs(10, 1), streaming=True)
    with pytest.raises(ValueError, match=r"'dpo' measures its reference on every row.*streaming=True"):
        make_trainer(max_steps=1).fit(HuggingFaceModel.from_data(data, name), data)
    with pytest.raises(ValueError, match="takes a CausalLMDataModule"):
        TransformerDecoder.from_data(data)
    pl.seed_everything(0)
    trainer = make_trainer(max_epochs=3, max_steps=40)
    trainer.fit(HuggingFaceModel.from_data(data, name, objective="reward", lr=0.05), data)
    assert trainer.callback_metrics["val/accuracy"] >= 0.9


@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_the_commands_train_chats_and_a_checkpoint_and_an_export_predict_alike(objective):
    template = "{% for m in messages %}{{ 'w1' if m.role == 'user' else 'w2' }} {{ m.content }} </s> {% endfor %}"
    template += "{% if add_generation_prompt %}w2 {% endif %}"
    name = save_tiny("llama", causal=True, tokenizer=tiny_tokenizer(chat_template=template))
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in pairs(8)]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = ["data=preference", "data.train=pairs.jsonl", "data.test=pairs.jsonl"]
    model = [f"model.name={name}", f"+model.objective={objective}", "model.lr=0.02", "model.max_new_tokens=3"]
    ltb("train", *data, *model, "model.lora=true", "hydra.run.dir=run")
    assert checkpoint_in("run")["ltb_config"]["config"]["trainer"]["max_epochs"] == 3
    reference = [f"+model.reference={name}"] * (objective == "dpo")
    ltb("test", "model.name=run/model", "data.test=pairs.jsonl", *reference, "hydra.run.dir=scored")
    assert metrics_in("scored")["test/margin"] == pytest.approx(metrics_in("run")["test/margin"], abs=1e-4)

    pair = {"prompt": "w5 w6", "chosen": "w8", "rejected": "w9"}
    whole = {"messages": [{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w8"}]}
    asked = [pair, {"prompt": "w5 w6", "chosen": "w8"}, whole, *["w5 w6"] * (objective == "dpo")]
    if objective == "dpo":
        ids = loaded("run/model").generate(torch.tensor([[5, 9, 10, 1, 6]]), max_new_tokens=3)[0, 5:]
        expected = [tiny_tokenizer().decode(ids, skip_special_tokens=True)] * 4
    else:
        net = transformers.AutoModelForSequenceClassification.from_pretrained("run/model")
        chosen, rejected = (net(torch.tensor([[5, 9, 10, 1, 6, id_, 1]])).logits.item() for id_ in (12, 13))
        expected = [
            pytest.approx(each, abs=1e-4) for each in ({"chosen": chosen, "rejected": rejected}, chosen, chosen)
        ]
    for path in "run/last.ckpt", "run/model", "run/adapter":
        assert Predictor.from_checkpoint(path).predict(asked) == expected, path


def test_dropout_that_a_layer_reads_from_the_config_is_off_too():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.FalconConfig(**sizes, hidden_dropout=0.5, attention_dropout=0.5, parallel_attn=False)
    net, ids = transformers.FalconForCausalLM(config), torch.arange(9)[None]
    remove_dropout(net)
    torch.testing.assert_close(net.train()(ids).logits, net.eval()(ids).logits)
    assert net.config.hidden_dropout == 0.5
