"""A chat that the user chose to cut keeps its system turn and its role headers."""

import pytest

from tests.chats.helpers import FORGETFUL, byte_tokenizer, chat_data, rows, turns

S, U, A = "<turn>system:S<end>", "<turn>user:", "<turn>assistant:"
SYSTEM = {"role": "system", "content": "S"}
CALL = {"tool_calls": [{"name": "f", "arguments": {}}]}
RESULTS = [{"role": "tool", "content": text} for text in "12"]
LONG = "0123456789"


@pytest.mark.parametrize(
    ("chat", "options", "expected"),
    [
        (turns("a", "b", "c", "d", "e", "f"), {"max_length": 52}, f"{U}c<end>{A}«d<end>»{U}e<end>{A}«f<end>»"),
        (turns("a", "b", "c", "d", "e", "f"), {"max_length": 51}, f"{U}e<end>{A}«f<end>»"),
        (turns("a", "b", LONG), {"max_length": 31}, f"{U}a<end>{A}«b<end>»"),
        (turns(LONG, "b"), {"max_length": 34}, f"{U}6789<end>{A}«b<end>»"),
        (turns(LONG, "b"), {"max_length": 34, "truncation_side": "right"}, f"{U}0123<end>{A}«b<end>»"),
        (turns("a", LONG), {"max_length": 34}, f"{U}a<end>{A}«01234»"),
        (turns(LONG, LONG), {"max_length": 37}, f"{U}56789<end>{A}«0123»"),
        (
            turns("a", CALL, RESULTS[0], CALL, RESULTS[1], "b"),
            {"max_length": 60},
            f"{U}a<end>{A}«[f {{}}]<end>»<turn>tool:2<end>{A}«b<end>»",
        ),
    ],
)
def test_what_stays(chat, options, expected):
    assert rows([SYSTEM, *chat], **options) == [S + expected]


def test_each_row_of_a_chat_is_cut_by_itself():
    chat = turns("a", "<think>x</think>b", "c", "<think>y</think>d")
    expected = [f"{U}a<end>{A}«<think>x</think>b<end>»", f"{U}c<end>{A}«<think>y</think>d<end>»"]
    assert rows(chat, FORGETFUL, max_length=30) == expected


def test_a_prompt_loses_its_early_turns():
    data = chat_data(predict=[{"messages": [SYSTEM, *turns("a", "b", "c")]}], messages="messages", max_length=40)
    (batch,) = data.predict_dataloader()
    assert byte_tokenizer().decode(batch["input_ids"][0]) == f"{S}{U}c<end>{A}"


@pytest.mark.parametrize(
    "long", [turns("a" * 5000, "b"), [{"role": "system", "content": "S" * 5000}, *turns("a", "b")]]
)
def test_nothing_is_cut_or_dropped_unasked(long):
    with pytest.raises(ValueError, match=r"row 1: the text has 50\d\d tokens"):
        chat_data([{"messages": turns("a", "b")}, {"messages": long}], messages="messages").setup("fit")


def test_a_chat_whose_system_turn_leaves_no_room_is_dropped_and_counted(caplog):
    chats = [{"messages": turns("a", "b")}, {"messages": turns("a", "b"), "system": LONG}]
    (batch,) = chat_data(chats, messages="messages", max_length=30).train_dataloader()
    assert batch.indices.tolist() == [0]
    assert "1 dropped for a system turn, tools and role headers that fill max_length" in caplog.text
