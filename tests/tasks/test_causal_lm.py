import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, strategies as st
from tokenizers.processors import TemplateProcessing
from torch.nn import functional as F

from lightning_text_buckets import CausalLMDataModule, FixedSize, Packed, Template, TokenIds
from tests.models.pretrained import tiny_tokenizer
from tests.toys import write_csv

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
ALONE = FixedSize(1, shuffle=False)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello!"},
    {"role": "user", "content": "Say Hello!"},
    {"role": "assistant", "content": "Hello!\nAgain."},
]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n BODY \n{% endfor %}".replace(" BODY ", "BODY")
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


@pytest.fixture(scope="module")
def smol():
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(SMOL)


def rows_of(loader):
    return [(batch["input_ids"][0].tolist(), batch["labels"][0].tolist()) for batch in loader]


def learned(data, labels):
    return data.tokenizers["text"].spell([label for label in labels if label != -100])


@pytest.mark.network
def test_gsm8k_has_the_ids_of_the_joined_text_and_learns_the_answer_and_its_end(corpora, smol):
    rows = [json.loads(line) for line in next((corpora / "gsm8k").glob("*.jsonl")).read_text().splitlines()[:60]]
    data = CausalLMDataModule(
        rows, prompt=Template("{question}\n"), completion="answer", tokenizer=SMOL, batching=ALONE
    )
    assert smol.pad_token_id == smol.eos_token_id
    for row, (ids, labels) in zip(rows, rows_of(data.train_dataloader()), strict=True):
        prompt = smol(row["question"] + "\n")["input_ids"]
        assert ids == smol(row["question"] + "\n" + row["answer"] + smol.eos_token)["input_ids"]
        assert labels == [-100] * len(prompt) + ids[len(prompt) :]


@pytest.mark.network
def test_a_token_of_both_sides_is_learned_and_counted(caplog):
    data = CausalLMDataModule([{"prompt": "Answer: ", "completion": "yes<|endoftext|>"}], tokenizer=GPT2)
    ((_, labels),) = rows_of(data.train_dataloader())
    assert learned(data, labels) == " yes<|endoftext|>"
    assert "1 with a token that joins the prompt to the completion" in caplog.text


@given(st.integers(0, 12), st.integers(1, 12), st.integers(2, 16))
def test_truncation_keeps_a_label_and_ends_only_a_whole_completion(prompt_length, length, limit):
    prompt, completion = [f"w{at}" for at in range(prompt_length)], [f"w{20 + at}" for at in range(length)]
    ids = TokenIds(99, eos_id=1, encode=lambda text: [int(word[1:]) + 2 for word in text.split()])
    rows = [(" ".join(prompt), " " + " ".join(completion))]
    (batch,) = CausalLMDataModule(rows, tokenizer=ids, max_length=limit).train_dataloader()
    ids, labels = batch["input_ids"][0], batch["labels"][0]
    kept = labels[labels != -100].tolist()
    assert len(ids) == min(limit, prompt_length + length + 1)
    assert kept == [*range(22, 22 + length), 1][: len(kept)]
    assert ids[labels == -100].tolist() == list(range(2, 2 + prompt_length))[prompt_length - len(ids) + len(kept) :]
    assert batch.num_targets == (labels[1:] != -100).sum() > 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"prompt": Template("q {text} a"), "completion": "end"}, "<bos> q d e a z <eos>"),
        ({"text": "text", "max_length": 9}, "<bos> a b c d e <eos>"),
        ({"text": "text", "max_length": 4, "overlong": "truncate"}, "<bos> a b c"),
        ({"text": "text", "max_length": 4, "overlong": "truncate", "truncation_side": "left"}, "<bos> d e <eos>"),
    ],
)
def test_what_a_long_row_keeps(options, expected):
    data = CausalLMDataModule([{"text": "a b c d e", "end": "z"}], **{"max_length": 7} | options)
    ((ids, _),) = rows_of(data.train_dataloader())
    assert data.tokenizers["text"].spell(ids) == expected


@pytest.mark.parametrize(
    "template",
    [
        None,
        TURNS.replace("BODY", "{{ m.content }}<|im_end|>")
        + PROMPT
        + "{% if not add_generation_prompt %}<|endoftext|>{% endif %}",
        TURNS.replace(
            "BODY",
            "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}<|im_end|>",
        )
        + PROMPT,
    ],
    ids=["own", "closed at the end", "marks without the end token"],
)
def test_chats_have_the_templates_ids_and_learn_every_assistant_turn(smol, template):
    shared = [
        {"from": {"user": "human", "assistant": "gpt"}.get(m["role"], m["role"]), "value": m["content"]} for m in CHAT
    ]
    Path("chats.jsonl").write_text(json.dumps({"messages": CHAT}))
    files = ["chats.jsonl", write_csv("chats.csv", [{"messages": json.dumps(shared)}])]
    data = CausalLMDataModule(files, messages="messages", chat_template=template, tokenizer=smol, batching=ALONE)
    first, second = rows_of(data.train_dataloader())
    assert first == second
    assert first[0] == smol.apply_chat_template(CHAT, chat_template=template)["input_ids"]
    assert learned(data, first[1]) == "Hello!<|im_end|>Hello!\nAgain.<|im_end|>"
    assert data.end_ids == [smol.eos_token_id]


def test_a_tokenizer_file_knows_the_token_that_ends_a_turn(smol):
    smol.backend_tokenizer.save("tokenizer.json")
    template = TURNS.replace("BODY", "{{ m.content }}<file_sep>") + PROMPT
    data = CausalLMDataModule([{"chat": CHAT[:3]}], messages="chat", chat_template=template, tokenizer="tokenizer.json")
    assert learned(data, rows_of(data.train_dataloader())[0][1]) == "Hello!<file_sep>"
    assert smol.convert_tokens_to_ids("<file_sep>") in data.end_ids


def test_a_last_message_of_the_user_is_answered_in_prediction_and_left_out_in_evaluation(smol):
    rows = [{"messages": CHAT[:4]}]
    data = CausalLMDataModule(None, rows, None, rows, messages="messages", tokenizer=smol)
    (val,), (predict,) = data.val_dataloader(), data.predict_dataloader()
    assert val.references == [["Hello!"]]
    for prompts, chat in (val.prompts, CHAT[:2]), (predict, CHAT[:4]):
        assert prompts["input_ids"][0].tolist() == smol.apply_chat_template(chat, add_generation_prompt=True).input_ids


@pytest.mark.network
def test_evaluation_has_the_prompts_of_prediction_padded_on_the_left(smol):
    rows = [{"messages": CHAT}, {"messages": CHAT[:3]}]
    data = CausalLMDataModule(None, rows, None, rows, messages="messages", tokenizer=SMOL, batching=FixedSize(2))
    (val,), (predict,) = data.val_dataloader(), data.predict_dataloader()
    chats = [CHAT[:4], CHAT[:2]]
    texts = smol.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    expected = dict(smol(texts, padding=True, padding_side="left", return_tensors="pt"))
    torch.testing.assert_close(val.prompts, expected)
    torch.testing.assert_close(predict.inputs, expected)
    assert val.references == [["Hello!\nAgain."], ["Hello!"]]
    assert val.to("meta").prompts["input_ids"].is_meta


def test_a_checkpoint_keeps_the_chat_template(smol):
    options = {"messages": "messages", "tokenizer": smol}
    template = TURNS.replace("BODY", "> {{ m.content }}<|im_end|>") + PROMPT
    trained = CausalLMDataModule([{"messages": CHAT}], chat_template=template, **options)
    expected, later = rows_of(trained.train_dataloader()), CausalLMDataModule(test=[{"messages": CHAT}], **options)
    later.load_state_dict(trained.state_dict())
    assert rows_of(later.test_dataloader()) == expected


def test_a_text_that_has_its_start_or_end_token_gets_no_second(smol):
    text = "<|im_start|>user\nHi.<|im_end|>\n"
    ((ids, _),) = rows_of(CausalLMDataModule([{"text": text}], text="text", tokenizer=smol).train_dataloader())
    assert smol.decode(ids) == text
    tokenizer = tiny_tokenizer(bos_token="<s>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    rows = [{"prompt": "<s> w1", "completion": " w2 </s>"}, {"prompt": "w1", "completion": " w2"}]
    data = CausalLMDataModule(rows, rows, tokenizer=tokenizer, batching=ALONE)
    assert rows_of(data.train_dataloader()) == [([3, 5, 6, 1], [-100, -100, 6, 1])] * 2
    assert [batch.references[0][0].strip() for batch in data.val_dataloader()] == ["w2"] * 2


def test_the_columns_of_a_prompt_are_joined_but_for_those_that_are_empty(smol):
    rows = [
        {"a": "Name one.", "c": " x"},
        {"a": "Shorten.", "b": "a day", "c": " y"},
        {"a": "Go.", "b": " ", "c": " z"},
    ]
    data = CausalLMDataModule(rows, prompt=["a", "b"], completion="c", tokenizer=smol, batching=ALONE)
    texts = [text for batch in data.train_dataloader() for text in data.decode(batch)]
    assert texts == ["Name one. x", "Shorten.\n\na day y", "Go. z"]
    with pytest.raises(ValueError, match="no row has the column 'd' of prompt="):
        CausalLMDataModule(rows, prompt=["a", "d"], completion="c", tokenizer=smol).setup("fit")


def test_ids_keep_their_labels_and_lose_their_padding():
    rows = [{"input_ids": [5, 6, 7, 1, 0], "labels": [-100, 6, -100, 1, -100], "attention_mask": [1, 1, 1, 1, 0]}]
    (batch,) = CausalLMDataModule(rows, text="input_ids", tokenizer=tiny_tokenizer()).train_dataloader()
    assert (rows_of([batch]), batch.num_targets) == ([([5, 6, 7, 1], [-100, 6, -100, 1])], 2)


def test_a_label_that_is_no_token_is_refused():
    rows = [{"input_ids": [5, 6], "labels": [5, 6]}, {"input_ids": [5, 6], "labels": [-1, 6]}]
    with pytest.raises(ValueError, match="row 1: a label must be -100 or a token id, but is -1"):
        CausalLMDataModule(rows, text="input_ids", tokenizer=tiny_tokenizer()).setup("fit")


def test_no_packed_row_is_asked_for_the_first_token_of_the_next():
    options = {"text": "input_ids", "tokenizer": TokenIds(9), "batching": Packed(8, width=None)}
    (batch,) = CausalLMDataModule([{"input_ids": [5, 6, 7]}] * 2, **options).train_dataloader()
    assert (batch["labels"].tolist(), batch.num_targets) == ([[-100, 6, 7, -100, 6, 7]], 4)


def test_an_empty_completion_is_dropped_and_counted(caplog):
    (batch,) = CausalLMDataModule([("a", "b"), ("a", " ")]).train_dataloader()
    assert batch.indices.tolist() == [0]
    assert "1 dropped for having nothing to learn" in caplog.text


def test_reduce_takes_shifted_losses_however_they_are_aligned():
    rows = [{"prompt": "a b c"[: 2 * n + 1], "completion": "d e"[: 3 - n], "w": n + 1} for n in range(3)]
    (batch,) = CausalLMDataModule(rows, weight="w").train_dataloader()
    labels, logits = batch["labels"], torch.randn(*batch["labels"].shape, 12)
    shifted = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    counts = (labels != -100).sum(1)
    expected = (shifted.sum(1) * batch.weights).sum() / (counts * batch.weights).sum()
    for losses in shifted, shifted.flatten(), F.pad(shifted, (0, 1)), F.pad(shifted, (1, 0)), shifted.sum(1) / counts:
        torch.testing.assert_close(batch.reduce(losses), expected)


def test_a_preview_marks_the_prompt(capsys):
    CausalLMDataModule([("a b", "c")]).preview()
    assert "input_ids  ⟦<bos> a b⟧ c <eos>" in capsys.readouterr().out


@pytest.mark.network
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "a", "text": "b"}, "got prompt= and text="),
        ({"messages": "a"}, "needs a pretrained tokenizer="),
        ({"messages": "a", "tokenizer": GPT2}, "has no chat template"),
        ({"prompt": "a", "completion": "b", "tokenizer": lambda text: [1]}, "no end token"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        CausalLMDataModule([{"a": "x", "b": "y"}], **options).setup("fit")
