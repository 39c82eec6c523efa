"""Every task, in every mode, under a real Trainer. A new task joins by one line in TASKS."""

import inspect
import pydoc
from collections import Counter, defaultdict

import pytest
import torch
from hypothesis import example, given, settings, strategies as st

from examples.masked_lm import MaskedLM
from lightning_text_buckets import (
    IGNORED_LABEL,
    CausalLMDataModule,
    ClassificationDataModule,
    CorpusError,
    DatasetDataModule,
    EmbeddingDataModule,
    Field,
    FixedSize,
    MaxTokens,
    Mix,
    Packed,
    PadCollate,
    PreferenceDataModule,
    QuestionAnsweringDataModule,
    Seq2SeqDataModule,
    TextDataModule,
    TokenClassificationDataModule,
    Tokens,
)
from lightning_text_buckets.loading.collator import padded_inputs
from lightning_text_buckets.tokens import resolve_tokenizer
from tests.ranks import make_trainer, on_ranks
from tests.releases.cases import OneWeight
from tests.toys import labelled, pairs, rows_in, write_csv

CLASSES = {"classes": list("abc")}

# The DataModule, what it adds to each row of a corpus of texts and pairs, and its options.
TASKS = {
    "multiclass": (ClassificationDataModule, lambda row: {}, CLASSES),
    "multilabel": (
        ClassificationDataModule,
        lambda row: {"label": "a,c,b"[: row % 6]},
        CLASSES | {"task": "multilabel"},
    ),
    "regression": (ClassificationDataModule, lambda row: {"label": row / 4}, {"task": "regression"}),
    "seq2seq": (Seq2SeqDataModule, lambda row: {}, {"fields": {"reversed": Field("source", reverse=True)}}),
    "causal": (CausalLMDataModule, lambda row: {}, {"prompt": "source", "completion": "target"}),
    "plain text": (CausalLMDataModule, lambda row: {}, {"text": "text"}),
    "tagging": (
        TokenClassificationDataModule,
        lambda row: {"words": "w1 w2 " * (row % 7 + 1), "tags": "a b " * (row % 7 + 1)},
        CLASSES,
    ),
    "spans": (
        TokenClassificationDataModule,
        lambda row: {"text": "w1 w2 " * (row % 7 + 1), "spans": [[0, 5, "a"]] * (row % 2)},
        {"text": "text", "classes": ["O", "B-a", "I-a"]},
    ),
    "questions": (
        QuestionAnsweringDataModule,
        lambda row: {"context": "w2 " * (row % 9) + "w3 w4", "answers": "w3" * (row % 3 > 0)},
        {"question": "source"},
    ),
    "embedding": (EmbeddingDataModule, lambda row: {}, {"anchor": "source", "positive": "target", "negatives": "text"}),
    "preference": (
        PreferenceDataModule,
        lambda row: {"other": "w1 " * (row % 5) + "w2 w1 w2"},
        {"prompt": "source", "chosen": "target", "rejected": "other"},
    ),
    "masked": (TextDataModule, lambda row: {}, {"task": MaskedLM(share=0.4, mask_token="w1")}),
    "dataset": (DatasetDataModule, lambda row: {}, {"lengths": len, "targets": len}),
}
LARGE, SMALL = 48, 16
MODES = {
    "indexed": lambda: {"train": ["large.csv", "small.csv"]},
    "streamed": lambda: {"train": ["large.csv", "small.csv"], "streaming": True, "buffer_size": 10},
    "mixed": lambda: {"train": Mix({"large": "large.csv", "small": "small.csv"}, weights=[1, 1])},
    "streamed mix": lambda: MODES["streamed"]() | MODES["mixed"]() | {"steps_per_epoch": 9},
    "packed": lambda: MODES["indexed"]() | {"batching": Packed(64, width=None)},
    "packed streamed mix": lambda: MODES["streamed mix"]() | {"batching": Packed(128, width=64, static_shapes=True)},
}

pytestmark = pytest.mark.parametrize("task", TASKS)


@pytest.fixture(autouse=True)
def _files(task):
    sides = zip(labelled(LARGE + SMALL), pairs(LARGE + SMALL), strict=True)
    rows = [text | pair | TASKS[task][1](row) | {"weight": row % 3 + 1} for row, (text, pair) in enumerate(sides)]
    write_csv("large.csv", rows[:LARGE])
    write_csv("small.csv", rows[LARGE:])
    ClassificationDataModule(rows).tokenizers["text"].save("words.json")


def modes_of(task):
    """A dataset is neither streamed, mixed nor packed."""
    return ["indexed"] if task == "dataset" else list(MODES)


def weight_of(task, row):
    return 1 if task == "dataset" else row % 3 + 1


def pad_ids(examples):
    return {"input_ids": PadCollate()(examples)}


def make_data(task, mode, batching=None):
    module, _, options = TASKS[task]
    if task == "dataset":
        examples = [list(range(row, row + row % 19 + 1)) for row in range(LARGE + SMALL)]
        return module(examples, **options, collate=pad_ids, batching=batching or MaxTokens(64))
    if task == "embedding":  # its batching says only how a step is encoded
        options = options | {"batch_size": 1 if batching else 4}
        batching = batching and MaxTokens(shuffle=False)
    options = options | {"extras": {"weight": "float"}, "weight": "weight"}
    return module(**{"batching": batching or MaxTokens(64)} | MODES[mode](), **options, tokenizer="words.json")


def row_numbers(batch):
    """As in an indexed split. A stream numbers the second file's rows from 2**32."""
    return [number % 2**32 + LARGE * (number >= 2**32) for number in batch.indices.tolist()]


def unmasked(task, inputs):
    """Masks differ by epoch, and the row that is under them does not."""
    if task != "masked":
        return inputs
    ids, labels = (torch.as_tensor(inputs[key]) for key in ("input_ids", "labels"))
    return {"input_ids": ids.where(labels == IGNORED_LABEL, labels), "attention_mask": inputs["attention_mask"]}


class Recorder(OneWeight):
    def __init__(self, task):
        super().__init__()
        self.task, self.steps = task, []

    def training_step(self, batch, batch_idx):
        data = self.trainer.datamodule
        padded = padded_inputs(batch, data.text_task.inputs(data.context()) if batch.packed else {})
        inputs = [{key: value[row].tolist() for key, value in padded.items()} for row in range(batch.num_rows)]
        step = {"epoch": self.current_epoch, "rows": row_numbers(batch), "inputs": inputs}
        self.steps.append(step | {"targets": batch.num_targets, "scale": batch.loss_scale})
        weights = [weight_of(self.task, row) for row in step["rows"]]
        assert batch.weights.tolist()[: batch.num_rows] == weights
        assert self.task == "dataset" or batch.extras["weight"].tolist()[: batch.num_rows] == weights
        return super().training_step(batch, batch_idx)


def train(task, mode):
    """This rank's steps in an unbroken run, and in one that is stopped and resumed."""
    unbroken, first, second = Recorder(task), Recorder(task), Recorder(task)
    make_trainer(max_epochs=2).fit(unbroken, make_data(task, mode))
    stopped = make_trainer(max_steps=3)
    stopped.fit(first, make_data(task, mode))
    stopped.save_checkpoint(f"{mode}.ckpt", weights_only=False)
    make_trainer(max_epochs=2).fit(second, make_data(task, mode), ckpt_path=f"{mode}.ckpt", weights_only=True)
    return unbroken.steps, first.steps + second.steps


def train_in_every_mode(task):
    return {mode: train(task, mode) for mode in modes_of(task)}


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_every_mode_gives_each_row_as_it_is_alone_and_resumes(task, world_size):
    alone = list(make_data(task, "indexed", FixedSize(1, shuffle=False)).train_dataloader())
    results = on_ranks(world_size, train_in_every_mode, task)
    for mode in modes_of(task):
        unbroken, resumed = zip(*(rank[mode] for rank in results), strict=True)
        assert resumed == unbroken, mode
        assert len(set(map(len, unbroken))) == 1, mode
        steps = [step for rank in unbroken for step in rank]
        for step in steps:
            assert step["targets"] == sum(alone[row].num_targets for row in step["rows"]), mode
            for row, inputs in zip(step["rows"], step["inputs"], strict=True):
                assert inputs.keys() == alone[row].keys() - ({"decoder_input_ids"} if "packed" in mode else set()), mode
                for key, value in unmasked(task, inputs).items():
                    expected = unmasked(task, alone[row])[key].flatten().tolist()
                    assert torch.as_tensor(value).flatten().tolist()[: len(expected)] == expected, (mode, key)
        for epoch in range(2):
            taken = [step for step in steps if step["epoch"] == epoch and step["rows"]]
            weights = [
                step["scale"] / sum(weight_of(task, n) * alone[n].num_targets for n in step["rows"]) for step in taken
            ]
            assert weights == pytest.approx([weights[0]] * len(taken)), mode
            seen = Counter(row for step in taken for row in step["rows"])
            if "mix" in mode:
                assert sum(seen[row] for row in seen if row >= LARGE) / seen.total() == pytest.approx(0.5, abs=0.1), (
                    mode
                )
            else:
                assert seen == Counter(range(LARGE + SMALL)), mode


def rows_of_a_fit(task, mode, checkpoint, limits):
    model, trainer = Recorder(task), make_trainer(**limits)
    trainer.fit(model, make_data(task, mode), ckpt_path=checkpoint, weights_only=True)
    trainer.save_checkpoint("stopped.ckpt", weights_only=False)
    return [row for step in model.steps for row in step["rows"]]


@pytest.mark.ranks
def test_an_epoch_that_began_on_2_ranks_ends_on_3(task):
    mode = "packed" if "packed" in modes_of(task) else "indexed"
    first = on_ranks(2, rows_of_a_fit, task, mode, None, {"max_steps": 2})
    second = on_ranks(3, rows_of_a_fit, task, mode, "stopped.ckpt", {"max_epochs": 1})
    assert all(first + second)
    assert rows_in(first + second) == list(range(LARGE + SMALL))


def test_help_shows_every_option(task):
    module = TASKS[task][0]
    parameters = inspect.signature(module).parameters.values()
    assert all(each.kind is not each.VAR_KEYWORD for each in parameters)
    described = pydoc.getdoc(module) + pydoc.getdoc(module.__init__)
    assert [
        each.name for each in parameters if f"{each.name}:" not in described and f"{each.name}," not in described
    ] == []


def tokens_by_row(data):
    """For each row and field, the ids that reach a batch of training."""
    inputs, found = data.text_task.inputs(data.context()), defaultdict(Counter)
    for batch in data.train_dataloader():
        padded = padded_inputs(batch, inputs)
        for key, each in ((key, each) for key, each in inputs.items() if isinstance(each, Tokens)):
            ids = unmasked("masked", padded)[key] if isinstance(data.text_task, MaskedLM) else padded[key]
            for number, row, length in zip(row_numbers(batch), ids.tolist(), batch.lengths[each.field], strict=False):
                found[number, key].update(row[:length])
    return found


def test_by_default_all_text_reaches_a_batch_or_set_up_stops(task):
    if task == "dataset":
        pytest.skip("a dataset has no text")
    module, _, options = TASKS[task]
    whole = tokens_by_row(module(**MODES["indexed"](), **options, tokenizer="words.json", max_length=None))
    tokenizer, outcomes = resolve_tokenizer("words.json"), set()

    @settings(max_examples=6)
    @example(own_limit=8, mode="indexed")
    @example(own_limit=64, mode="indexed")
    @given(own_limit=st.integers(8, 32), mode=st.sampled_from(["indexed", "streamed", "packed"]))
    def check(own_limit, mode):
        tokenizer.max_length = own_limit
        try:
            found = tokens_by_row(module(**MODES[mode](), **options, tokenizer=tokenizer))
        except CorpusError as error:
            outcomes.add("stopped" if "max_length=" in str(error) else error)
        else:
            outcomes.add("whole")
            assert [place for place, ids in whole.items() if not ids <= found[place]] == []

    check()
    assert {"whole"} <= outcomes <= {"whole", "stopped"}
