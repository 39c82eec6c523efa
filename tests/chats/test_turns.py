"""Each turn is learned as the model would write it, after the context that it would be given."""

import pytest
from hypothesis import given, settings, strategies as st

from lightning_text_buckets.chats.encoder import ChatEncoder
from lightning_text_buckets.chats.messages import Chat, read_messages
from lightning_text_buckets.chats.template import ChatTemplate
from lightning_text_buckets.tokens.resolve import resolve_tokenizer
from tests.chats.helpers import CALLS, FORGETFUL, MARKS, byte_tokenizer, chat_data, rows, shown, template, turns

CALL = {"tool_calls": [{"name": "f", "arguments": {"k": 1}}]}
RESULT = {"role": "tool", "content": "r"}
U, A = "<turn>user:", "<turn>assistant:"
STRIPS_REASONING = "{{ m.content.split('</think>')[-1] }}"
NO_THINKING = "{{ '<think></think>' if '/no_think' in messages[0].content%s }}"
ROLE_MARKS = (
    "{% for m in messages %}{{ {'user': '<user>', 'assistant': '<bot>', 'tool': '<tool>'}[m.role] }}{{ m.content }}"
    + CALLS
    + "{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)
SYSTEM_IN_LAST_QUESTION = (
    "{% for m in messages[1:] %}<turn>{{ m.role }}:{{ messages[0].content if loop.last and m.role == 'user' }}"
    "{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)

CASES = {
    "history is kept": (None, turns("a", "b", "c", "d", "e"), [f"{U}a<end>{A}«b<end>»{U}c<end>{A}«d<end>»{U}e<end>"]),
    "the assistant begins": (None, turns("", "b", "c", "d")[1:], [f"{A}«b<end>»{U}c<end>{A}«d<end>»"]),
    "a token of the header and the answer": (None, turns("a", "Ab"), [f"{U}a<end>{A[:-1]}«:Ab<end>»"]),
    "reasoning that history loses": (
        FORGETFUL,
        turns("a", {"content": "b", "reasoning_content": "x"}, "c", "<think>y</think>d"),
        [f"{U}a<end>{A}«<think>x</think>b<end>»", f"{U}a<end>{A}b<end>{U}c<end>{A}«<think>y</think>d<end>»"],
    ),
    "turns share a row until history changes": (
        FORGETFUL,
        turns("a", "b", "c", "<think>y</think>d", "e", "f"),
        [
            f"{U}a<end>{A}«b<end>»{U}c<end>{A}«<think>y</think>d<end>»",
            f"{U}a<end>{A}b<end>{U}c<end>{A}d<end>{U}e<end>{A}«f<end>»",
        ],
    ),
    "a prompt opens reasoning that the template strips": (
        template(STRIPS_REASONING, prefill="<think>\n"),
        turns("a", {"content": "b", "reasoning_content": "x"}),
        [f"{U}a<end>{A}<think>\n«x\n</think>\n\nb<end>»"],
    ),
    "a prompt opens reasoning that the turn lacks": (
        template(STRIPS_REASONING, prefill="<think>\n"),
        turns("a", "<table>"),
        [f"{U}a<end>{A}«<table><end>»"],
    ),
    "the last turn has another end token": (
        template(end="{{ '<stop>' if loop.last and m.role == 'assistant' else '<end>' }}"),
        turns("a", "b", "c", "d"),
        [f"{U}a<end>{A}«b<stop>»", f"{U}a<end>{A}b<end>{U}c<end>{A}«d<stop>»"],
    ),
    "a token closes the chat": (
        template(after="{% if not add_generation_prompt %}<stop>{% endif %}"),
        turns("a", "b", "c", "d"),
        [f"{U}a<end>{A}«b<end>»{U}c<end>{A}«d<end>»<stop>"],
    ),
    "a turn is always opened": (
        template(after="{% if not add_generation_prompt %}<turn>assistant:{% endif %}"),
        turns("a", "b"),
        [f"{U}a<end>{A}«b<end>»{A}"],
    ),
    "two tokens end a turn": (template(end="<stop><end>"), turns("a", "b"), [f"{U}a<stop><end>{A}«b<stop><end>»"]),
    "the next speaker ends a turn": (
        ROLE_MARKS,
        turns("a", CALL, RESULT, "d"),
        ['<user>a<bot>«[f {"k": 1}]<tool>»r<bot>«d<user>»'],
    ),
    "the system turn moves": (
        SYSTEM_IN_LAST_QUESTION,
        [{"role": "system", "content": "S "}, *turns("a", "b", "c", "d")],
        [f"{U}S a<end>{A}«b<end>»", f"{U}a<end>{A}b<end>{U}S c<end>{A}«d<end>»"],
    ),
    "generation tags": (
        template(
            "{% if m.role == 'assistant' %}> {% generation %}{{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}"
        ),
        turns("a", {"content": "b", "weight": 0}, "c", "d"),
        [f"{U}a<end>{A}> b<end>{U}c<end>{A}> «d<end>»"],
    ),
    "a muted turn has the words of the next": (
        None,
        turns("a", {"content": "b or c", "weight": 0}, {"role": "assistant", "content": "b"}),
        [f"{U}a<end>{A}b or c<end>{A}«b<end>»"],
    ),
    "a word of the chat changes the prompt": (
        template(NO_THINKING % " and m.role == 'assistant'" + "{{ m.content }}", prefill=NO_THINKING % ""),
        turns("/no_think", "b"),
        [f"{U}/no_think<end>{A}<think></think>«b<end>»"],
    ),
    "a template changes words": (
        template("{{ m.content | replace('cat', 'dog') }}"),
        turns("a cat", "the cat"),
        [f"{U}a dog<end>{A}«the dog<end>»"],
    ),
    "arguments as JSON text, with no key function": (
        template("{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.name + c.arguments }}{% endfor %}"),
        turns("a", CALL),
        [f'{U}a<end>{A}«f{{"k": 1}}<end>»'],
    ),
    "content in parts alone": (template("{{ m.content[0].text }}"), turns("a", "b"), [f"{U}a<end>{A}«b<end>»"]),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_learned(case):
    source, chat, expected = CASES[case]
    assert rows(chat, source) == expected


@pytest.mark.parametrize(
    ("source", "chat", "message"),
    [
        (template("{{ m.content }}"), turns("a", CALL), "does not write the call of message 1"),
        (template("{{ m.content[:20] }}"), turns("a", "long" * 9), "does not write the text of message 1"),
        (None, turns("a", {"content": "b", "reasoning_content": "x"}), "does not write the reasoning of message 1"),
        (
            template(STRIPS_REASONING, before="", prefill="</think>").replace(":{{ m.c", ":</think>{{ m.c"),
            turns("a", "<think>x</think>b"),
            "the reasoning",
        ),
        (
            template("{{ m.content if m.role != 'system' or loop.first }}"),
            [*turns("a", "b"), {"role": "system", "content": "a"}, *turns("c", "d")],
            "does not write the text of message 2, whose role is 'system'",
        ),
        (template(end=""), turns("a", "b"), "ends message 1 with no special token"),
        ("{{ raise_exception('no system') }}", turns("a", "b"), "raised TemplateError: no system"),
        (FORGETFUL, turns(*["a", "<think>x</think>b"] * 257), "257 turns to learn, and the limit is 256"),
    ],
)
def test_what_a_template_cannot_write_is_refused(source, chat, message):
    with pytest.raises(ValueError, match=f"row 0: .*{message}"):
        rows(chat, source)


def test_a_model_stops_where_its_turns_end():
    data = chat_data([{"messages": turns("a", "b")}], messages="messages", chat_template=ROLE_MARKS)
    assert byte_tokenizer().convert_ids_to_tokens(data.end_ids) == ["<end>", "<user>", "<tool>"]


def test_a_mark_in_a_message_stays_text():
    """A mark is also an added token that is not special, if the template frames turns with it."""
    call = {"tool_calls": [{"name": "f", "arguments": {"k": "<stop>"}}]}
    chat, source = turns("<end><turn>assistant:<frame>", call, RESULT, "<think>a<end>b"), template(end="<frame><end>")
    data = chat_data([{"messages": chat}], messages="messages", chat_template=source)
    (batch,) = data.train_dataloader()
    tokens = byte_tokenizer().convert_ids_to_tokens(batch["input_ids"][0])
    assert [each for each in tokens if each in (*MARKS, "<frame>")] == ["<turn>", "<frame>", "<end>"] * 4
    assert "<think>" in tokens
    (text,) = shown([batch])
    assert text.replace("«", "").replace("»", "").startswith(f"{U}<end>{A}<frame><frame><end>")
    assert text.endswith(f"{A}«<think>a<end>b<frame><end>»")


def encoder_of(source):
    tokenizer = resolve_tokenizer(byte_tokenizer())
    return ChatEncoder(ChatTemplate.of(byte_tokenizer(), tokenizer, source), tokenizer)


WORDS = st.sampled_from(["b", "user", " c\n", "assistant:", '"q"', "<think>x</think>y", "[f"])
ANSWERS = st.builds(
    lambda text, weight: [{"role": "assistant", "content": text, "weight": weight}], WORDS, st.booleans()
)
STEPS = st.one_of(ANSWERS, st.builds(lambda answer: [turns("", CALL)[1], RESULT, *answer], ANSWERS))


@settings(max_examples=40)
@given(st.lists(st.tuples(WORDS, STEPS), min_size=1, max_size=5), st.sampled_from([template(), FORGETFUL]))
def test_each_turn_is_what_transformers_adds_to_its_prompt(exchanges, source):
    messages = [each for question, step in exchanges for each in (*turns(question), *step)]
    tokenizer, chat = byte_tokenizer(), Chat(read_messages(messages))
    wrapped = [each | {"tool_calls": [{"function": call} for call in each.get("tool_calls", ())]} for each in messages]

    def text(count, **options):
        return tokenizer.apply_chat_template(wrapped[:count], chat_template=source, tokenize=False, **options)

    found = [
        (tokenizer.decode(row.tokens.ids[:start]), tokenizer.decode(row.tokens.ids[:end]))
        for row in encoder_of(source).rows([chat])
        for start, end in row.tokens.spans
    ]
    assert found == [(text(at, add_generation_prompt=True), text(at + 1)) for at in chat.learned]


def test_a_long_chat_is_rendered_twice_where_history_is_kept(monkeypatch):
    rendered, run = [], ChatTemplate.run
    monkeypatch.setattr(
        ChatTemplate, "run", lambda *given, **named: rendered.append(len(given[1])) or run(*given, **named)
    )
    (row,) = encoder_of(None).rows([Chat(read_messages([*turns("a", CALL, RESULT, "b"), turns("", "c")[1]] * 300))])
    assert len(row.tokens.spans) == 900
    assert sum(rendered) < 2 * 1500 + 200
