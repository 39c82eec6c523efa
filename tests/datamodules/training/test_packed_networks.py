"""A user's own model of transformers is checked on packed rows, as the step calls it, before any update."""

import pytest
import pytorch_lightning as pl
import torch

from lightning_text_buckets import (
    CausalLMDataModule,
    ClassificationDataModule,
    DatasetDataModule,
    Packed,
    Seq2SeqDataModule,
)
from tests.ranks import make_trainer
from tests.toys import labelled, pairs, sentences

transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 64, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SIZES |= {"initializer_range": 0.5}


class Own(pl.LightningModule):
    def __init__(self, net, loss=lambda net, batch: net(**batch).loss):
        super().__init__()
        self.net, self.loss, self.calls = net, loss, 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def trains(model, data):
    trainer = make_trainer(max_steps=2, max_epochs=2)
    trainer.fit(model, data)
    return trainer.global_step == model.calls == 2


def is_refused(model, data, match):
    before = [weights.clone() for weights in model.parameters()]
    with pytest.raises(ValueError, match=match):
        trains(model, data)
    return all(map(torch.equal, before, model.parameters()))


def test_a_decoder_needs_the_positions():
    data = CausalLMDataModule([{"text": text} for text in sentences(20)], text="text", batching=Packed(128))
    assert trains(Own(llama()), data)
    without = Own(llama(), lambda net, batch: net(batch["input_ids"], labels=batch["labels"]).loss)
    assert is_refused(without, data, "Your LlamaForCausalLM gives a packed row other results")


def test_an_encoder_needs_the_block_mask():
    data = ClassificationDataModule(labelled(20), batching=Packed(128))
    config = transformers.BertConfig(**SIZES, num_labels=3)

    def loss(net, batch, **mask):
        states = net.bert(batch["input_ids"], position_ids=batch["position_ids"], **mask).last_hidden_state
        return torch.nn.functional.cross_entropy(net.classifier(batch.unpack(states)[:, 0]), batch["labels"])

    net = transformers.BertForSequenceClassification(config)
    assert is_refused(Own(net), data, "cannot take a packed batch")
    padding_only = Own(net, lambda net, batch: loss(net, batch, attention_mask=(batch.segment_ids > 0).long()))
    assert is_refused(padding_only, data, "Your BertModel gives a packed row other results")
    assert trains(Own(net, lambda net, batch: loss(net, batch, attention_mask=batch.block_mask())), data)


def test_an_encoder_decoder_is_refused():
    config = transformers.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    data = Seq2SeqDataModule(pairs(20), batching=Packed(128))
    assert is_refused(Own(transformers.T5ForConditionalGeneration(config)), data, "one mask for its encoder")


def test_a_decoder_on_a_dataset_must_have_no_cache():
    examples, net = [{"input_ids": list(range(4, 7 + n))} for n in range(5)], llama()
    flatten = transformers.DataCollatorWithFlattening()
    data = DatasetDataModule(examples, lengths=[3, 4, 5, 6, 7], collate=flatten, batching=Packed(64, width=None))
    assert is_refused(Own(net), data, "use_cache=False")
    assert is_refused(Own(net, lambda net, batch: net(batch["input_ids"]).logits.mean()), data, "keeps them apart")
    net.config.use_cache = False
    assert trains(Own(net), data)
