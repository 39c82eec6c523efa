import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lightning_text_buckets import ClassificationDataModule, models
from tests.models.pretrained import save_tiny
from tests.toys import labelled

pytest.importorskip("transformers")

FAMILIES = ["bert", "camembert", "distilbert", "electra", "mpnet", "roberta", "xlm-roberta"]


def model_and_batch(family, **options):
    folder = save_tiny(family, head="abc", num_hidden_layers=2, **options)
    data = ClassificationDataModule(labelled(9), tokenizer=folder)
    (batch,) = data.train_dataloader()
    return models.HuggingFaceModel.from_data(data, folder).double(), batch


def assert_same_as_the_plain_network(model, batch):
    results = []
    for run in model, lambda **inputs: model.net(**inputs).logits:
        model.zero_grad()
        logits = run(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
        logits.square().sum().backward()
        results.append({"logits": logits} | {name: each.grad for name, each in model.named_parameters()})
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_last_layer_ends_on_one_token_with_the_same_logits_and_gradients(family):
    model, batch = model_and_batch(family)
    assert_same_as_the_plain_network(model.eval(), batch)
    work = []
    for run in model, model.net:
        with FlopCounterMode(display=False) as counter:
            run(**batch)
        work.append(counter.get_total_flops())
    assert work[0] < work[1]


def test_a_hook_sees_every_token():
    model, batch = model_and_batch("bert")
    widths = []
    model.net.base_model.register_forward_hook(lambda _, __, output: widths.append(output[0].shape[1]))
    model(**batch)
    assert widths == [batch["input_ids"].shape[1]]


def test_gradient_checkpointing_keeps_the_whole_layer():
    model, batch = model_and_batch("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model.net.gradient_checkpointing_enable()
    assert_same_as_the_plain_network(model, batch)
