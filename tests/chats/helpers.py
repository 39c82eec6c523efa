"""Small chat templates, a tokenizer for them, and a way to read what a DataModule learns."""

from functools import cache
from itertools import groupby

import pytest
import tokenizers

from lightning_text_buckets import CausalLMDataModule, FixedSize

MARKS = ["<end>", "<pad>", "<turn>", "<stop>", "<user>", "<bot>", "<tool>"]
CALLS = "{% for c in m.tool_calls or [] %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"


def template(body="{{ m.content }}" + CALLS, end="<end>", prefill="", before="", after=""):
    tools = "{% if tools %}<turn>tools:{{ tools | map(attribute='function') | list | tojson }}<end>{% endif %}"
    turns = "{% for m in messages %}<turn>{{ m.role }}:" + body + end + "{% endfor %}"
    return before + tools + turns + "{% if add_generation_prompt %}<turn>assistant:" + prefill + "{% endif %}" + after


# As reasoning models have it: the last turn alone keeps its reasoning.
FORGETFUL = template(
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content if loop.last or m.role != 'assistant' else m.content.split('</think>')[-1] }}" + CALLS
)


@cache
def byte_tokenizer():
    """A token for each byte, and one for ``:A``, which reaches from a role's header into an answer."""
    transformers = pytest.importorskip("transformers")
    vocabulary = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), ":A"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: at for at, each in enumerate(vocabulary)}, [(":", "A")])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(MARKS)
    backend.add_tokens(["<think>", "</think>", "<frame>"])
    specials = {"eos_token": "<end>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template(), **specials)


def turns(*contents):
    """The user and the assistant take turns. A dict is a message's keys."""
    records = (each if isinstance(each, dict) else {"content": each} for each in contents)
    return [{"role": ("user", "assistant")[at % 2], "content": ""} | record for at, record in enumerate(records)]


def chat_data(*splits, **options):
    return CausalLMDataModule(
        *splits, **{"tokenizer": byte_tokenizer(), "batching": FixedSize(1, shuffle=False)} | options
    )


def shown(loader):
    """The text of each row, with what is learned between « and »."""
    texts = []
    for batch in loader:
        pairs = zip(batch["input_ids"][0].tolist(), batch["labels"][0].tolist(), strict=True)
        runs = ((learned, [id_ for id_, _ in run]) for learned, run in groupby(pairs, lambda pair: pair[1] != -100))
        texts.append(
            "".join(("«{}»" if learned else "{}").format(byte_tokenizer().decode(ids)) for learned, ids in runs)
        )
    return texts


def rows(messages, chat_template=None, **options):
    data = chat_data([{"messages": messages}], messages="messages", chat_template=chat_template, **options)
    return shown(data.train_dataloader())
