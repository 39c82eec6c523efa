"""Tries the rule for chats on every stock template that TRL ships, and times the set-up of long chats.

    python -m benchmarks.chat_templates [--templates FOLDER] [--data ../shared] [--verbose]

Each template gets a chat of several turns, one with reasoning and one with a call. Each turn that we learn is checked
against `apply_chat_template`: its context must be the prompt for that turn, and its text what the chat adds to that.
The tokenizer is one of bytes, whose special tokens are the marks in the template's source.
"""

import argparse
import importlib.util
import itertools
import json
import re
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import tokenizers
import transformers

from lightning_text_buckets import CausalLMDataModule, FixedSize

MARK = re.compile(
    r"<\|[^\s<>'\"]+>|<[^\s<>'\"]+\|>|<｜[^\s<>]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</s>|</assistant>"
)
PARAMETERS = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "A town"}},
    "required": ["port"],
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High tide", "parameters": PARAMETERS}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def with_reasoning(messages):
    return [
        each | {"reasoning_content": f"Halve it, step {at}."} if at % 2 else each for at, each in enumerate(messages)
    ]


CHATS = {
    "Several turns": {"messages": turns("Name a fruit.", "A pear.", "A tree?", "An oak.", "A bird?", "A wren.")},
    "Reasoning": {"messages": with_reasoning(turns("Is 9 odd?", "Yes, it is.", "And 8?", "No, it is even."))},
    "A call": {
        "messages": [
            {"role": "user", "content": "When is the water high?"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "call00001", "name": "tide", "content": "06h12"},
            {"role": "assistant", "content": "At 06:12."},
        ],
        "tools": TOOLS,
    },
}


def byte_tokenizer(source):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<|begin|>", "<|stop|>", *MARK.findall(source)}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|begin|>", eos_token="<|stop|>", chat_template=source
    )


def our_turns(chat, tokenizer, folder):
    """The context and the text of each turn that is learned, and the number of rows."""
    options = {"tokenizer": tokenizer, "batching": FixedSize(1, shuffle=False), "max_length": None, "cache_dir": folder}
    found, batches = [], list(CausalLMDataModule([chat], messages="messages", **options).train_dataloader())
    for batch in batches:
        ids, place = batch["input_ids"][0].tolist(), 0
        for is_learned, run in itertools.groupby((batch["labels"][0] != -100).tolist()):
            start, place = place, place + len(list(run))
            found += [(tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:place]))] * is_learned
    return found, len(batches)


def their_texts(chat, at, tokenizer):
    """The prompt for a turn and the chat up to it, in each form of messages that the template takes."""
    as_json = CALL | {"function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}
    forms = [
        lambda each: each,
        lambda each: each | {"tool_calls": [as_json]} if "tool_calls" in each else each,
        lambda each: each | {"content": [{"type": "text", "text": each["content"]}]},
    ]
    for form in forms:
        messages, options = list(map(form, chat["messages"])), {"tools": chat.get("tools"), "tokenize": False}
        try:
            prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, **options)
            yield prompt, tokenizer.apply_chat_template(messages[: at + 1], **options)
        except Exception:  # a template raises what it likes
            yield "", ""


def parts_of(message):
    return [message["content"], message.get("reasoning_content", ""), "Brest" * ("tool_calls" in message)]


def agrees(context, turn, prompt, whole, chat, at):
    """The prompt may go on with a tag that the turn does not have. The turn must end with a mark.

    Where a template leaves them out, we add the reasoning between think tags, and the mark of the next speaker.
    """
    message, before = chat["messages"][at], chat["messages"][at - 1]["content"]
    if not (prompt.startswith(context) and before in context and all(part in turn for part in parts_of(message))):
        return False
    if context != prompt and (context + turn).startswith(prompt):
        return False
    if message["content"] and MARK.sub("", turn.rpartition(message["content"])[2]).strip():
        return False
    if message.get("reasoning_content", "") not in whole:
        turn = turn.partition("</think>\n\n")[2]
    said, ends = re.subn(rf"(?:{MARK.pattern})\Z", "", turn)
    return ends == 1 and said in whole[whole.rindex(before) :]


def can_write(chat, tokenizer):
    """Whether `apply_chat_template` writes each turn, the message before it and the tools, in one form or another."""

    def writes(at, prompt, whole):
        context = [chat["messages"][at - 1]["content"], "High tide" * ("tools" in chat)]
        return all(part in prompt for part in context) and all(part in whole for part in parts_of(chat["messages"][at]))

    return all(any(writes(at, *texts) for texts in their_texts(chat, at, tokenizer)) for at in answers(chat))


def answers(chat):
    return [at for at, message in enumerate(chat["messages"]) if message["role"] == "assistant"]


def verdict(chat, tokenizer, folder):
    try:
        found, rows = our_turns(chat, tokenizer, folder)
    except ValueError as error:
        return ("wrongly refused" if can_write(chat, tokenizer) else "refused"), str(error).partition("messages, ")[2]
    is_right = len(found) == len(answers(chat)) and all(
        any(agrees(*ours, *theirs, chat, at) for theirs in their_texts(chat, at, tokenizer))
        for ours, at in zip(found, answers(chat), strict=True)
    )
    return ("wrong" if not is_right else "one row" if rows == 1 else "several rows"), repr([turn for _, turn in found])


def compare_templates(templates, verbose):
    files = [file for file in sorted(templates.glob("*.jinja")) if not file.stem.endswith("_training")]
    counts, kinds = defaultdict(Counter), ["one row", "several rows", "refused", "wrongly refused", "wrong"]
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            tokenizer = byte_tokenizer(file.read_text(encoding="utf-8"))
            for title, chat in CHATS.items():
                kind, detail = verdict(chat, tokenizer, folder)
                counts[title][kind] += 1
                if verbose or kind.startswith("wrong"):
                    print(f"{file.stem}, {title}: {kind}: {detail}", flush=True)
    print(f"\n| {len(files)} templates | {' | '.join(kinds)} |\n|---{'|---:' * len(kinds)}|")
    for title, count in counts.items():
        print(f"| {title} | {' | '.join(str(count[kind]) for kind in kinds)} |")


def least_cpu_time(function):
    times = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            began = time.process_time()
            function(folder)
            times.append(time.process_time() - began)
    return min(times)


def time_set_up(corpora, name):
    """What more chats add to a cold set-up, since loading the tokenizer costs the same for any number."""
    lines = (corpora / "gsm8k" / "test.jsonl").read_text(encoding="utf-8").splitlines()
    texts = [text for problem in map(json.loads, lines) for text in (problem["question"], problem["answer"])]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def set_up(chats):
        rows, options = [{"messages": chat} for chat in chats], {"tokenizer": tokenizer, "max_length": None}
        return least_cpu_time(
            lambda folder: CausalLMDataModule(rows, messages="messages", cache_dir=folder, **options).setup("fit")
        )

    fixed = set_up([turns(*texts[:2])])
    print(f"\nThe set-up of one short chat takes {fixed:.2f} s.\n")
    print(
        "| Chats | Messages in each | Set-up beyond that | `apply_chat_template` | Ratio |\n|---:" + "|---:" * 4 + "|"
    )
    for count, length in (6000, 2), (600, 20), (10, 1200), (1, 12000):
        words = itertools.cycle(texts)
        chats = [turns(*itertools.islice(words, length)) for _ in range(count)]
        ours, theirs = (
            set_up(chats) - fixed,
            least_cpu_time(lambda _, chats=chats: tokenizer.apply_chat_template(chats)),
        )
        print(f"| {count:,} | {length:,} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f} |", flush=True)


def count_glaive(corpora, name, template):
    options = {"tokenizer": name, "chat_template": template, "max_length": 16384, "batching": FixedSize(1)}
    with tempfile.TemporaryDirectory() as folder:
        file, counts = next((corpora / "glaive").glob("*.json")), Counter()
        data = CausalLMDataModule(file, messages="conversations", cache_dir=folder, **options)
        for batch in data.train_dataloader():
            for is_learned, run in itertools.groupby(batch["labels"][0].tolist(), lambda label: label != -100):
                counts["<tool_call>" in data.decode(run) if is_learned else None] += 1
    print(f"\nglaive under {template.stem}: {counts[True]} calls and {counts[False]} answers are learned.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--templates", type=Path, help="by default, the folder of the installed TRL")
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--verbose", action="store_true", help="print what is learned under each template")
    options = parser.parse_args()

    templates = options.templates or Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    compare_templates(templates, options.verbose)
    count_glaive(options.data / "corpora", options.tokenizer, templates / "qwen2_5.jinja")
    time_set_up(options.data / "corpora", options.tokenizer)


if __name__ == "__main__":
    main()
