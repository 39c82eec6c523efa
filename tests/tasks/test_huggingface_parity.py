"""Our tensors against those of Hugging Face's own tokenizers and collators. Downloads the tokenizers."""

import pytest
import torch
import transformers as hf

from lightning_text_buckets import ClassificationDataModule, MaxTokens, Seq2SeqDataModule
from tests.toys import sentences

ODD = ["Héllo,  wörld! ", " it's £20–25…", "日本語のテキスト", "a </s> b [SEP] c", "x"]
FIRST, SECOND = ODD + sentences(20), sentences(20, seed=1) + ODD
ROWS = [{"a": a, "b": b, "label": row % 2} for row, (a, b) in enumerate(zip(FIRST, SECOND, strict=True))]
LIMITS = {"max_length": 24, "batching": MaxTokens(120)}


def check(data, encode, collate, model):
    for batch in data.train_dataloader():
        theirs = collate([encode(ROWS[row]) for row in batch.indices])
        torch.testing.assert_close(dict(**batch), dict(theirs))
    before = model.get_input_embeddings().weight.detach().clone()
    (model(**batch).loss * batch.loss_scale).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert 0 < (model.get_input_embeddings().weight - before).abs().sum() < torch.inf


@pytest.mark.network
@pytest.mark.parametrize("as_object", [False, True])
@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
def test_bert(columns, as_object):
    name = "google-bert/bert-base-uncased"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    data = ClassificationDataModule(ROWS, text=columns, tokenizer=tokenizer if as_object else name, **LIMITS)
    config = hf.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)

    def encode(row):
        return {**tokenizer(*(row[name] for name in columns), truncation=True, max_length=24), "label": row["label"]}

    check(data, encode, hf.DataCollatorWithPadding(tokenizer), hf.BertForSequenceClassification(config))


@pytest.mark.network
def test_a_tokenizer_that_pads_on_the_left():
    tokenizer = hf.AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    config = hf.GPT2Config(n_embd=8, n_layer=1, n_head=1, pad_token_id=tokenizer.pad_token_id)

    def encode(row):
        return {**tokenizer(row["a"], truncation=True, max_length=24), "label": row["label"]}

    data = ClassificationDataModule(ROWS, text="a", tokenizer=tokenizer, **LIMITS)
    check(data, encode, hf.DataCollatorWithPadding(tokenizer), hf.GPT2ForSequenceClassification(config))


def tiny_t5():
    config = hf.T5Config(d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config)


def tiny_bart():
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    return hf.BartForConditionalGeneration(hf.BartConfig(d_model=8, **sides))


@pytest.mark.network
@pytest.mark.parametrize("start_given", [False, True])
@pytest.mark.parametrize(
    ("name", "make_model"), [("google-t5/t5-small", tiny_t5), ("facebook/bart-large-cnn", tiny_bart)]
)
def test_seq2seq(name, make_model, start_given):
    tokenizer, model = hf.AutoTokenizer.from_pretrained(name), make_model()
    start = model.config.decoder_start_token_id if start_given else None
    data = Seq2SeqDataModule(ROWS, source="a", target="b", tokenizer=name, decoder_start_id=start, **LIMITS)

    def encode(row):
        labels = tokenizer(text_target=row["b"])["input_ids"][:24]  # a target that is cut has no end token
        return {**tokenizer(row["a"], truncation=True, max_length=24), "labels": labels}

    check(data, encode, hf.DataCollatorForSeq2Seq(tokenizer, model if start_given else None), model)
