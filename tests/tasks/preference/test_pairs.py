"""From the layouts in which pairs are saved to the ids of both answers."""

import json
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from lightning_text_buckets import CorpusError, FixedSize, Mix, Packed, PreferenceDataModule, Template
from tests.chats.helpers import FORGETFUL, byte_tokenizer, turns
from tests.toys import write_csv

QUESTION, YES, NO = turns("q"), turns("q", "yes")[1:], turns("q", "no")[1:]
SYSTEM = [{"role": "system", "content": "s"}]
ASKED = "<turn>user:q<end><turn>assistant:"


def pair_data(*splits, **options):
    return PreferenceDataModule(
        *splits, **{"tokenizer": byte_tokenizer(), "batching": FixedSize(1, shuffle=False)} | options
    )


def shown(data):
    """Both texts of each pair, with what is scored between « and »."""

    def text(ids, labels):
        runs = groupby(zip(ids[0].tolist(), labels[0].tolist(), strict=True), lambda pair: pair[1] != -100)
        decode = byte_tokenizer().decode
        return "".join(
            ("«{}»" if is_scored else "{}").format(decode([id_ for id_, _ in run])) for is_scored, run in runs
        )

    return [
        (text(batch["input_ids"], batch["chosen_labels"]), text(batch["rejected_ids"], batch["rejected_labels"]))
        for batch in data.train_dataloader()
    ]


def share_gpt(messages):
    return [
        {"from": {"user": "human", "assistant": "gpt"}[each["role"]], "value": each["content"]} for each in messages
    ]


CHATS = {
    "lists": ({"prompt": QUESTION, "chosen": YES, "rejected": NO}, {}),
    "single messages": ({"prompt": "q", "chosen": YES[0], "rejected": NO[0]}, {}),
    "texts after messages": ({"messages": QUESTION, "chosen": "yes", "rejected": "no"}, {}),
    "whole chats": ({"chosen": QUESTION + YES, "rejected": QUESTION + NO}, {}),
    "whole chats and a text": ({"prompt": "q ", "chosen": QUESTION + YES, "rejected": QUESTION + NO}, {}),
    "whole chats and a third": ({"messages": QUESTION + YES, "chosen": QUESTION + YES, "rejected": QUESTION + NO}, {}),
    "texts and the chosen chat": ({"messages": QUESTION + YES, "chosen": "yes", "rejected": "no"}, {}),
    "ShareGPT": ({"conversations": share_gpt(QUESTION), "chosen": share_gpt(YES)[0], "rejected": share_gpt(NO)[0]}, {}),
    "texts": (
        {"a": "q", "b": "", "y": "yes", "n": "no"},
        {"prompt": ["a", "b"], "chosen": "y", "rejected": "n", "chat": True},
    ),
}


@pytest.mark.parametrize("layout", CHATS)
def test_every_layout_of_a_chat_gives_the_same_pair_from_json_and_from_a_table(layout):
    row, options = CHATS[layout]
    Path("pairs.jsonl").write_text(json.dumps(row))
    write_csv("json.csv", [{key: each if isinstance(each, str) else json.dumps(each) for key, each in row.items()}])
    write_csv("pandas.csv", [{key: str(each) for key, each in row.items()}])
    for corpus in [row], "pairs.jsonl", "json.csv", "pandas.csv":
        assert shown(pair_data(corpus, **options)) == [(f"{ASKED}«yes<end>»", f"{ASKED}«no<end>»")], corpus


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": "q: ", "chosen": "yes", "rejected": "no<end>"}, {}),
        ({"chosen": "q: yes", "rejected": "q: no"}, {}),
        ({"question": "q", "chosen": "q: yes", "rejected": "q: no"}, {}),
        ({"asked": "q", "chosen": "yes", "rejected": "no"}, {"prompt": Template("{asked}: ")}),
    ],
)
def test_every_layout_of_texts_gives_the_same_pair(row, options):
    assert shown(pair_data([row], **options)) == [("q: «yes<end>»", "q: «no<end>»")]


def test_a_stray_row_does_not_hide_that_the_answers_hold_their_prompt():
    row = {"question": "q", "chosen": "q: yes", "rejected": "q: no"}
    assert len(shown(pair_data([row] * 10 + [row | {"chosen": ""}, row | {"question": "Q"}]))) == 11


def test_a_common_beginning_needs_no_space():
    assert shown(pair_data([{"chosen": "你好吗？ok", "rejected": "你好吗？no"}])) == [
        ("你好吗？«ok<end>»", "你好吗？«no<end>»")
    ]


def test_both_answers_are_scored_from_a_token_that_joins_one_to_the_prompt():
    texts = {"prompt": "q:", "chosen": "A", "rejected": "B"}
    assert shown(pair_data([texts])) == [("q«:A<end>»", "q«:B<end>»")]
    assert shown(pair_data([texts | {"prompt": QUESTION}])) == [(f"{ASKED[:-1]}«:A<end>»", f"{ASKED[:-1]}«:B<end>»")]


def test_only_the_assistants_turns_after_the_chats_part_are_scored():
    row = {"system": "s", "chosen": turns("q", "a", "r", "yes", "more", "b"), "rejected": turns("q", "a", "r", "no")}
    before = f"<turn>system:s<end>{ASKED}a<end><turn>user:r<end><turn>assistant:"
    chosen = f"{before}«yes<end>»<turn>user:more<end><turn>assistant:«b<end>»"
    assert shown(pair_data([row])) == [(chosen, f"{before}«no<end>»")]


def test_a_text_that_repeats_one_turn_of_a_chat_does_not_replace_the_chat():
    row = {"prompt": "r", "messages": turns("q", "a", "r"), "chosen": "yes", "rejected": "no"}
    assert shown(pair_data([row]))[0][1] == f"{ASKED}a<end><turn>user:r<end><turn>assistant:«no<end>»"


def test_tools_are_read_under_either_of_their_names():
    template = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}" + byte_tokenizer().chat_template
    for column in "tools", "functions":
        row = CHATS["lists"][0] | {column: [{"name": "lookup"}]}
        assert "lookup" in shown(pair_data([row], chat_template=template))[0][0]


def test_a_mix_joins_chats_and_whole_texts():
    mix = Mix({"texts": [{"chosen": "q: yes", "rejected": "q: no"}], "chats": [CHATS["ShareGPT"][0]]})
    assert sorted(pair[1] for pair in shown(pair_data(mix))) == [f"{ASKED}«no<end>»", "q: «no<end>»"]


@pytest.mark.parametrize("chat", [False, True])
def test_equal_and_empty_answers_are_counted_and_left_out(chat, caplog):
    answers = [("yes", "no"), ("yes", "yes"), ("yes", " "), ("x" * 99 + "1", "x" * 99 + "2")]
    rows = [{"prompt": "q", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    data = pair_data(rows, rows, chat=chat, max_length=40)
    assert [batch.indices.tolist() for batch in (*data.train_dataloader(), *data.val_dataloader())] == [[0], [0]]
    assert "train: of 4 rows, 2 dropped for equal answers, 1 dropped for an empty answer" in caplog.text


@settings(max_examples=20)
@given(sizes=st.tuples(*[st.integers(1, 70)] * 3), chat=st.booleans(), limit=st.integers(40, 80))
def test_a_cut_keeps_one_prompt_and_spares_a_pair_that_fits(sizes, chat, limit):
    prompt, chosen, rejected = (letter * size for letter, size in zip("pcr", sizes, strict=True))
    row = {
        "prompt": SYSTEM + turns("early", "turn", prompt) if chat else prompt,
        "chosen": chosen,
        "rejected": rejected,
    }
    (whole,), (cut,) = (pair_data([row], max_length=each).train_dataloader() for each in (None, limit))
    lengths = [[int(each) for each in batch.lengths.values()] for batch in (whole, cut)]
    assert max(lengths[1]) <= limit
    assert lengths[0] == lengths[1] or max(lengths[0]) > limit
    (pair,) = shown(pair_data([row], max_length=limit))
    prompts, answers = zip(*(text.split("«") for text in pair), strict=True)
    assert prompts[0] == prompts[1]
    assert prompts[0].startswith("<turn>system:s<end>" if chat else "p")
    assert [
        answer.endswith("<end>»") or length == limit for answer, length in zip(answers, lengths[1], strict=True)
    ] == [True] * 2


def test_the_pairs_of_one_prompt_stay_on_one_side_of_a_split():
    rows = [{"prompt": f"q{row % 10}", "chosen": f"y{row}", "rejected": "n"} for row in range(40)]
    data = pair_data(rows, val_fraction=0.3, batching=Packed(64, share_prefixes=True))
    loaders = data.train_dataloader(), data.val_dataloader()
    train, val = ({row % 10 for batch in loader for row in batch.indices.tolist()} for loader in loaders)
    assert (len(train), len(val)) == (7, 3)


THOUGHT = {"content": "a", "reasoning_content": "t"}


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"task": "q", "chosen": "yes", "rejected": "no"}], {}, "row 0: this pair has no prompt.*prompt="),
        (
            [{"instruction": "q", "input": text, "chosen": "Sure, yes", "rejected": "Sure, no"} for text in ("", "x")],
            {},
            r"row 0: .*prompt=\['instruction', 'input'\]",
        ),
        (
            [{"task": "q", "chosen": f"{word} yes", "rejected": "It is no"} for word in ("It", "It", "Oh")],
            {},
            "row 2: this pair has no prompt",
        ),
        ([{"chosen": YES, "rejected": NO}], {}, "row 0: the answers have no prompt"),
        ([{"chosen": turns("q", "a"), "rejected": turns("r", "a")}], {}, "row 0: an answer begins with .*'user'"),
        ([{"prompt": "q", "chosen": [1, 2], "rejected": [3]}], {}, "row 0: .* must be a text or messages"),
        ([{"prompt": "q", "chosen": "yes", "refused": "no"}], {}, "'rejected'"),
        ([{"prompt": "q", "chosen": "yes", "rejected": "no"}], {"system": "rules"}, "no row has the column 'rules'"),
        (
            [CHATS["lists"][0], {"prompt": QUESTION, "chosen": turns("q", THOUGHT, "r", "b")[1:], "rejected": NO}],
            {"chat_template": FORGETFUL},
            "row 1: an answer has several turns",
        ),
    ],
)
def test_a_pair_that_cannot_be_read_is_named(rows, options, message):
    with pytest.raises(CorpusError, match=message):
        pair_data(rows, **options).setup()


@pytest.mark.parametrize(("chat", "prompt"), [(False, "q"), (True, ASKED)])
def test_a_file_of_lines_holds_prompts_to_predict_for(chat, prompt):
    Path("prompts.txt").write_text("q\n")
    (batch,) = pair_data(predict="prompts.txt", chat=chat).predict_dataloader()
    assert byte_tokenizer().decode(batch.prompts["input_ids"][0]) == prompt


def test_the_answers_cannot_have_limits_of_their_own():
    with pytest.raises(ValueError, match="max_length must be the same for both"):
        pair_data([], max_length={"chosen": 8})
