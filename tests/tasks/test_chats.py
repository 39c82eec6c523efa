"""Chats in the layouts in which people save them, in every mode."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_text_buckets import CausalLMDataModule, FixedSize, MaxTokens, Mix, Packed, Predictor, Template
from lightning_text_buckets.models import TransformerDecoder
from tests.chats.helpers import FORGETFUL, byte_tokenizer, chat_data, shown, template, turns
from tests.cli.running import ltb
from tests.models.pretrained import save_tiny
from tests.ranks import make_trainer, on_ranks
from tests.releases.cases import OneWeight
from tests.toys import write_csv

U, A = "<turn>user:", "<turn>assistant:"
TOOL, CALL = {"name": "f"}, {"name": "f", "arguments": {"k": "v"}}
WITH_A_CALL = (
    f'<turn>tools:[{{"name": "f"}}]<end><turn>system:S<end>'
    f'{U}a<end>{A}«[f {{"k": "v"}}]<end>»<turn>tool:r<end>{A}«b<end>»'
)
PLAIN = f"{U}a<end>{A}«b<end>»"
SECOND_TURN = f"{U}x<end>{A}y<end>{PLAIN}"


def jsonl(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def openai(call):
    calls = [{"id": "c1", "type": "function", "function": call}]
    return turns("a", {"content": None, "tool_calls": calls}, {"role": "tool", "content": "r"}, "b")


def sharegpt(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


LAYOUTS = {
    "OpenAI's": (
        {
            "messages": [{"role": "system", "content": "S"}, *openai(CALL | {"arguments": '{"k":"v"}'})],
            "tools": [{"type": "function", "function": TOOL}],
        },
        {},
        WITH_A_CALL,
    ),
    "ShareGPT's": (
        {
            "conversations": sharegpt(
                ("human", "a"), ("function_call", json.dumps(CALL)), ("observation", "r"), ("gpt", "b")
            ),
            "system": "S",
            "tools": json.dumps([TOOL]),
        },
        {"messages": "conversations"},
        WITH_A_CALL,
    ),
    "OpenAI's older": (
        {
            "messages": turns("a", {"function_call": CALL}, {"role": "function", "content": "r"}, {"refusal": "b"}),
            "system": "S",
            "functions": [TOOL],
        },
        {},
        WITH_A_CALL,
    ),
    "roles of calls": (
        {
            "messages": sharegpt(("human", "a"), ("act", json.dumps(CALL)), ("tool_response", "r"), ("gpt", "b")),
            "system": "S",
            "tools": [TOOL],
        },
        {"roles": {"act": "function_call"}},
        WITH_A_CALL,
    ),
    "other columns": (
        {"m": openai(CALL), "s": "S", "t": [TOOL]},
        {"messages": "m", "system": "s", "tools": "t"},
        WITH_A_CALL,
    ),
    "columns left out": (
        {"messages": turns("a", "b"), "system": "S", "tools": [TOOL]},
        {"system": False, "tools": False},
        PLAIN,
    ),
    "a weight": ({"messages": turns("x", {"content": "y", "weight": 0}, "a", "b")}, {}, SECOND_TURN),
    "train": ({"messages": turns("x", {"content": "y", "train": False}, "a", "b")}, {}, SECOND_TURN),
    "a result that is a list": (
        {"messages": [{"role": "tool", "content": ["x", "y"]}, {"role": "assistant", "content": "b", "weight": 1}]},
        {},
        f'<turn>tool:["x", "y"]<end>{A}«b<end>»',
    ),
    "an empty turn": ({"messages": turns("x", "", "a", "b")}, {}, SECOND_TURN.replace("y", "")),
    "parts": ({"messages": turns(*({"content": [{"type": "text", "text": each}]} for each in "ab"))}, {}, PLAIN),
    "roles": (
        {"messages": sharegpt(("Customer", "a"), ("agent", "b"))},
        {"roles": {"customer": "user", "agent": "Assistant"}},
        PLAIN,
    ),
    "TRL's": ({"prompt": turns("x", "y", "a"), "completion": turns("", "b")[1:]}, {}, SECOND_TURN),
    "two columns": ({"p": turns("x", "y", "a"), "c": turns("", "b")[1:]}, {"messages": ["p", "c"]}, SECOND_TURN),
    "a Template": (
        {"q": "a", "c": "b"},
        {"prompt": Template("{q}?"), "completion": "c", "chat": True},
        PLAIN.replace(":a", ":a?"),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_one_text_from_json_and_from_parquet(layout):
    row, options, expected = LAYOUTS[layout]
    files = [jsonl("a.jsonl", [row])]
    if layout != "a result that is a list":  # a column of Parquet has one type
        pq.write_table(pa.Table.from_pylist([row]), "a.parquet")
        files.append("a.parquet")
    assert shown(chat_data(files, **options).train_dataloader()) == [expected] * len(files)


def test_any_row_may_lack_a_further_column():
    rows = [{"q": "a", "c": "b"}, {"q": "a", "more": "x", "c": "b", "system": "S"}, {"q": "a", "more": "", "c": "b"}]
    data = chat_data(jsonl("a.jsonl", rows), prompt=["q", "more"], completion="c", chat=True)
    assert shown(data.train_dataloader()) == [PLAIN, f"<turn>system:S<end>{U}a\n\nx<end>{A}«b<end>»", PLAIN]


def test_a_dataset_gives_no_call_the_arguments_of_another_and_json_keeps_its_nulls():
    datasets = pytest.importorskip("datasets")
    rows = [{"messages": openai({"name": "f", "arguments": each})} for each in ({"on": True}, {"content": 5})]
    expected = shown(chat_data(jsonl("a.jsonl", rows)).train_dataloader())
    loaded = datasets.Dataset.from_json("a.jsonl", cache_dir="datasets")
    loaded.to_parquet("a.parquet")
    for table in loaded, datasets.Dataset.from_list(rows), "a.parquet":
        assert shown(chat_data(table).train_dataloader()) == expected
    with_null = jsonl("b.jsonl", [{"messages": openai({"name": "f", "arguments": {"k": None}})}])
    assert '[f {"k": null}]' in shown(chat_data(with_null).train_dataloader())[0]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (
            {"messages": sharegpt(("human", "a"), ("agent", "b"))},
            {},
            r"line 1: .*\['human', 'agent'\].* roles=\{'agent'",
        ),
        ({"messages": turns("a", "b")}, {"roles": {"agent": "asistant"}}, "must map 'agent' to 'system'"),
        ({"messages": turns({"content": [{"type": "image"}]}, "b")}, {}, "only text can be read"),
        ({"messages": turns("a", {"content": "b", "weight": 0.5})}, {}, "'weight' must be 0 or 1"),
        ({"messages": openai({"name": "f", "arguments": "{k"})}, {}, "'{k' is not JSON"),
        ({"messages": turns("a", {"content": "b", "function_calls": "f(k=1)"})}, {}, "is not JSON"),
        ({"messages": [{"speaker": "a"}]}, {}, "a message needs 'role' and 'content'"),
        ({"messages": repr(turns("a", "b"))}, {}, "is not JSON"),
        ({"messages": turns("a")}, {}, "1 dropped for having nothing to learn"),
        ({"messages": turns("a", "b")}, {"tools": "tool"}, "no row has the column 'tool' of tools="),
        ({"messages": turns("a", "b")}, {"chat_template": "gone.jinja"}, "neither a Jinja template nor a file"),
        (
            {"messages": turns("a", "b"), "tools": [{"name": "a"}]},
            {"chat_template": template().replace("if tools", "if false")},
            "does not write the list of tools.* tools=False",
        ),
    ],
)
def test_refusals(row, options, message):
    with pytest.raises(ValueError, match=message):
        chat_data(jsonl("a.jsonl", [row]), messages="messages", **options).setup("fit")


def test_a_template_is_read_from_the_json_in_which_transformers_saves_it():
    Path("chat_template.json").write_text(json.dumps({"chat_template": template(before="\n")}))
    data = chat_data([{"messages": turns("a", "b")}], chat_template="chat_template.json")
    assert shown(data.train_dataloader()) == ["\n" + PLAIN]


def reasoned(count):
    """Chats of two rows each."""
    return [
        {"messages": turns(f"q{n}", f"<think>x</think>b{n}", "c" * (n % 5 + 1), f"<think>y</think>d e f {n}")}
        for n in range(count)
    ]


def mixed(**options):
    Path("lines.txt").write_text("".join(f"line {n}\n" for n in range(4)))
    corpora = {
        "reasoned": jsonl("a.jsonl", reasoned(8)),
        "shared": write_csv(
            "b.csv", [{"conversations": json.dumps(sharegpt(("human", f"s{n}"), ("gpt", "b")))} for n in range(4)]
        ),
        "pairs": jsonl("c.jsonl", [{"prompt": f"p{n}", "completion": "b"} for n in range(4)]),
        "texts": jsonl("d.jsonl", [{"text": f"text {n}"} for n in range(4)]),
        "lines": "lines.txt",
    }
    return Mix(corpora, **options)


@pytest.mark.parametrize("options", [{}, {"messages": "messages"}, {"messages": "messages", "text": "text"}])
def test_a_mix_joins_layouts_and_plain_text(options):
    texts = set(shown(chat_data(mixed(), **options).train_dataloader()))
    assert len(texts) == 24
    assert {f"{U}s1<end>{A}«b<end>»", f"{U}p1<end>{A}«b<end>»", "«text 1<end>»", "«line 1<end>»"} < texts


class Recorder(OneWeight):
    def __init__(self):
        super().__init__()
        self.steps = []

    def training_step(self, batch, batch_idx):
        self.steps.append((batch["input_ids"].tolist(), batch.num_targets))
        return super().training_step(batch, batch_idx)


def stop_and_resume(mix):
    modes = {
        "indexed": {"train": "a.jsonl"},
        "packed mix": {"train": mix, "batching": Packed(128, width=None)},
        "streamed": {"train": "a.jsonl", "streaming": True, "buffer_size": 3},
        "streamed mix": {"train": mix, "streaming": True, "buffer_size": 5, "steps_per_epoch": 6},
    }
    targets = {}
    for name, mode in modes.items():
        unbroken, stopped = Recorder(), Recorder()
        options = {"messages": "messages", "chat_template": FORGETFUL, "batching": MaxTokens(128)} | mode
        make_trainer(max_epochs=1).fit(unbroken, chat_data(**options))
        (trainer := make_trainer(max_steps=2)).fit(stopped, chat_data(**options))
        trainer.save_checkpoint(f"{name}.ckpt", weights_only=False)
        make_trainer(max_epochs=1).fit(stopped, chat_data(**options), ckpt_path=f"{name}.ckpt", weights_only=True)
        assert stopped.steps == unbroken.steps, name
        targets[name] = sum(count for _, count in unbroken.steps)
    return targets


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_every_mode_learns_each_turn_once_and_resumes(world_size):
    results = on_ranks(world_size, stop_and_resume, mixed(weights=[4, 1, 1, 1, 1]))
    for mode in "indexed", "streamed":
        assert sum(rank[mode] for rank in results) == 8 * (6 + 11)


def test_the_rows_of_a_chat_stay_on_one_side_of_a_validation_split():
    data = chat_data(reasoned(12), messages="messages", chat_template=FORGETFUL, val_fraction=0.25)
    train, val = ([batch.indices.item() for batch in each] for each in (data.train_dataloader(), data.val_dataloader()))
    assert sorted(train + val) == sorted([*range(12)] * 2)
    assert (len(val), set(train) & set(val)) == (6, set())


class Perfect(TransformerDecoder):
    """Writes what follows its prompt in the batch's own rows."""

    def generate_for(self, batch):
        rows = [ids[mask == 1].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
        prompts = [ids[mask == 1].tolist() for ids, mask in zip(*batch.prompts.values(), strict=True)]
        written = [next(row[len(each) :] for row in rows if row[: len(each)] == each) for each in prompts]
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, written)), True, byte_tokenizer().pad_token_id)


def test_a_perfect_model_scores_100_on_the_last_turn_of_each_chat():
    calls = [{"messages": openai({"name": "f", "arguments": {"k": "one two"}})[:2]}]
    mix = Mix({"chats": reasoned(6) + calls, "texts": [{"text": f"text {n}"} for n in range(6)]})
    data = chat_data(mix, test=reasoned(3) + calls, chat_template=FORGETFUL, val_fraction=0.5, batching=FixedSize(3))
    model, trainer = Perfect.from_data(data, width=8, layers=1), make_trainer()
    for split, (scores,) in {"val": trainer.validate(model, data), "test": trainer.test(model, data)}.items():
        assert scores[f"{split}/bleu"] == pytest.approx(100)
    references = [each["references"] for each in model.details["test"]["texts"]]
    assert references == [*([f"<think>y</think>d e f {n}"] for n in range(3)), ['[f {"k": "one two"}]']]


def test_a_run_its_checkpoint_and_its_export_keep_the_template_of_a_file():
    transformers, source = pytest.importorskip("transformers"), template(before="<stop>${x}")
    name = save_tiny("llama", causal=True, tokenizer=byte_tokenizer(), vocab_size=len(byte_tokenizer()))
    Path("mine.jinja").write_text(source)
    rows = [{"prompt": sharegpt(("customer", f"q{n}")), "completion": turns("", "b")[1:]} for n in range(4)]
    data = [
        "data=causal_lm",
        f"data.train={jsonl('a.jsonl', rows)}",
        "data.chat_template=mine.jinja",
        "data.roles={customer: user}",
    ]
    quick = ["trainer=cpu", "trainer.max_epochs=1", "callbacks.lr_finder.enabled=false", "model.max_new_tokens=2"]
    ltb("train", *data, "model=huggingface", f"model.name={name}", *quick, "hydra.run.dir=run")
    Path("mine.jinja").unlink()
    ltb("train", "ckpt_path=run/last.ckpt", "trainer.max_epochs=2", "hydra.run.dir=run")
    assert transformers.AutoTokenizer.from_pretrained("run/model").chat_template == source
    for predictor in Predictor.from_checkpoint("run/last.ckpt"), Predictor.from_checkpoint("run/model"):
        questions = [{"prompt": "a"}, {"prompt": sharegpt(("customer", "a"))}]
        (batch,) = predictor.data.loader_for(questions)
        assert byte_tokenizer().batch_decode(batch["input_ids"]) == [f"<stop>${{x}}{U}a<end>{A}"] * 2
        assert len(set(predictor.predict(["a", *questions]))) == 1


def test_a_run_that_began_with_whole_chats_goes_on_with_them():
    row = reasoned(1)[0] | {"system": "S"}
    state = chat_data([row], messages="messages", chat_template=FORGETFUL).state_dict()
    state["learned"]["rules"] |= {"chats_by_turn": False, "ignored_columns": ["tools", "system"]}
    data = CausalLMDataModule(val=[row], messages="messages", tokenizer=byte_tokenizer())
    data.load_state_dict(state)
    assert shown(data.val_dataloader()) == [f"{U}q0<end>{A}«b0<end>»{U}c<end>{A}«<think>y</think>d e f 0<end>»"]
