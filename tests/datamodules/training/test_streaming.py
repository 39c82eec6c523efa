import gzip
import itertools
import json
import os
import re
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from lightning_text_buckets import ClassificationDataModule, MaxTokens, Mix, Seq2SeqDataModule, TokenIds
from tests.datamodules.training.checkpoints import check_every_resume, fit
from tests.ranks import make_trainer, on_ranks
from tests.toys import Toy, labelled, pairs, rows_in, write_csv

tokenized = []


def word_numbers(text):
    return [int(word[1:]) + 2 for word in text.split()]


def noted_word_numbers(text):
    tokenized.append(text)
    return word_numbers(text)


def stream(train, **options):
    tokenizer = TokenIds(2000, eos_id=1, encode=word_numbers)
    defaults = {"tokenizer": tokenizer, "classes": list("abc"), "batching": MaxTokens(80), "buffer_size": 16}
    return ClassificationDataModule(train, streaming=True, **defaults | options)


def numbered(count):
    """Rows that tell their own number by their first word."""
    return [row | {"text": f"w{number} {row['text']}"} for number, row in enumerate(labelled(count))]


def numbers_in(batches):
    return [number - 2 for batch in batches for number in batch["input_ids"][: batch.num_rows, 0].tolist()]


class Reiterable:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def every_kind_of_source(rows):
    for folder, bounds in {"unequal": [0, 90, 93, 120], "many": range(121)}.items():
        Path(folder).mkdir()
        for number, (first, end) in enumerate(itertools.pairwise(bounds)):
            write_csv(f"{folder}/{number:03}.csv", rows[first:end])
    Path("rows.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    pd.DataFrame(rows).to_parquet("rows.parquet")
    for field in "text", "label":
        Path(field).write_text("".join(f"{row[field]}\n" for row in rows))
    return {
        "one file": write_csv("rows.csv", rows),
        "unequal files": "unequal/*.csv",
        "many files": "many/*.csv",
        "compressed": "rows.jsonl.gz",
        "parquet": "rows.parquet",
        "aligned": {"text": "text", "label": "label"},
        "url": Path("rows.csv").absolute().as_uri(),
        "list": rows,
        "iterable": Reiterable(rows),
    }


def train_on_each(sources):
    results = {}
    for name, source in sources.items():
        tokenized.clear()
        tokenizer = TokenIds(2000, encode=noted_word_numbers)
        model = fit(
            stream(source, val=[{"text": "w1990", "label": "a"}], tokenizer=tokenizer), model=Toy(2000), max_epochs=2
        )
        epochs = [[b for b, (at, _, _) in zip(model.batches, model.seen, strict=True) if at == e] for e in range(2)]
        results[name] = {
            "numbers": [numbers_in(batches) for batches in epochs],
            "indices": [rows_in(batches) for batches in epochs],
            "steps": list(map(len, epochs)),
            "tokenized": {int(text.split()[0][1:]) for text in tokenized if re.match(r"w\d", text)},  # no probes
            "validations": len(model.validated),
        }
    return results


@pytest.mark.ranks
def test_every_source_is_shuffled_then_sharded_once():
    results = on_ranks(2, train_on_each, every_kind_of_source(numbered(120)))
    for name in results[0]:
        first, second = (result[name] for result in results)
        assert first["steps"] == second["steps"], name
        for epoch in range(2):
            assert sorted(first["numbers"][epoch] + second["numbers"][epoch]) == list(range(120)), name
            assert len(set(first["indices"][epoch] + second["indices"][epoch])) == 120, name
        for rank in first, second:
            mine = [set(numbers) for numbers in rank["numbers"]]
            assert mine[0] != mine[1], f"{name}: a rank's rows must not follow from their position"
            if "files" not in name:  # where a file ends, a buffer may be read again with other shares
                assert rank["tokenized"] - {1990} == mine[0] | mine[1], name
            assert rank["validations"] == 2, name


def train_on_few_rows():
    model = fit(stream(labelled(4), val=labelled(2), buffer_size=1), model=Toy(2000), max_epochs=1)
    return [(batch.indices.tolist(), batch.loss_scale) for batch in model.batches], model.weights(), model.validated


@pytest.mark.ranks
def test_a_rank_that_runs_dry_gets_filler():
    results = on_ranks(3, train_on_few_rows)
    batches = [batch for rank, _, _ in results for batch in rank]
    assert rows_in([rows for rows, _ in batches]) == [0, 1, 2, 3]
    assert sorted(scale for _, scale in batches) == [0, 0, 1, 1, 1, 1]
    assert all(abs(weight) < 10 for weight in results[0][1])
    assert all(len(validated) == 1 for _, _, validated in results)


def words():
    return TokenIds(64, eos_id=1, encode=word_numbers)


def one_pass():
    return stream(["a.csv", "b.csv"], val=labelled(3), tokenizer=words(), buffer_size=9)


def endless():
    return stream(["a.csv", "b.csv"], val=labelled(3), tokenizer=words(), buffer_size=9, steps_per_epoch=5)


def endless_mix():
    mix = Mix({"a": "a.csv", "b": "b.csv"}, weights=[1, 1])
    return stream(mix, tokenizer=words(), buffer_size=9, steps_per_epoch=5)


@pytest.fixture
def unequal_files():
    write_csv("a.csv", labelled(23))
    write_csv("b.csv", labelled(4, seed=1))


@pytest.mark.usefixtures("unequal_files")
@pytest.mark.parametrize(
    ("make_data", "options"),
    [
        (one_pass, {"max_epochs": 2}),
        (one_pass, {"max_epochs": 2, "max_steps": 99, "accumulate_grad_batches": 4}),
        (endless, {"max_epochs": 3, "accumulate_grad_batches": 2}),
        (endless_mix, {"max_epochs": 2, "limit_train_batches": 3}),
    ],
)
def test_resumes_from_every_hook(tmp_path, make_data, options):
    assert check_every_resume(make_data, tmp_path, options) > 15


@pytest.mark.ranks
@pytest.mark.usefixtures("unequal_files")
@pytest.mark.parametrize("make_data", [one_pass, endless_mix])
def test_resumes_on_two_ranks(tmp_path, make_data):
    hooks = "on_train_batch_end", "on_train_epoch_end"
    assert min(on_ranks(2, check_every_resume, make_data, tmp_path, {"max_epochs": 2}, hooks)) > 5


def train_until(max_steps, checkpoint):
    model, trainer = Toy(2000), make_trainer(max_epochs=1, max_steps=max_steps)
    trainer.fit(model, stream("unequal/*.csv"), ckpt_path=checkpoint)
    trainer.save_checkpoint(f"{max_steps}.ckpt")
    return numbers_in(model.batches), {
        round(batch.loss_scale / batch.num_rows, 9) for batch in model.batches if batch.num_rows
    }


@pytest.mark.ranks
def test_stopped_on_two_ranks_and_resumed_on_three_and_on_one():
    every_kind_of_source(numbered(120))
    runs = [on_ranks(2, train_until, 1, None), on_ranks(3, train_until, 3, "1.ckpt"), [train_until(-1, "3.ckpt")]]
    numbers, weights = zip(*itertools.chain(*runs), strict=True)
    assert all(numbers)
    assert sorted(itertools.chain(*numbers)) == list(range(120))
    assert len(set().union(*weights)) == 1


@pytest.mark.usefixtures("unequal_files")
def test_a_changed_stream_is_refused():
    trainer = make_trainer(max_steps=2)
    trainer.fit(Toy(), one_pass())
    trainer.save_checkpoint("a.ckpt")
    write_csv("a.csv", labelled(23, seed=9))
    with pytest.raises(ValueError, match="has changed since"):
        fit(one_pass(), "a.ckpt", Toy(), max_epochs=1)


def fail_on_one_rank():
    messages = []
    bad_label = [*labelled(40), {"text": "w1", "label": "z"}]
    for rows in labelled(40, seed=int(os.environ["RANK"])), write_csv(f"{os.getpid()}.csv", bad_label):
        with pytest.raises((ValueError, RuntimeError)) as error:
            fit(stream(rows), model=Toy(2000), max_epochs=1)
        messages.append(str(error.value))
    return messages


@pytest.mark.ranks
def test_trouble_on_one_rank_stops_all():
    for different, bad_label in on_ranks(2, fail_on_one_rank):
        assert "ranks read different training data" in different
        assert "line 42: the label 'z'" in bad_label


def test_steps_per_epoch_cuts_an_endless_stream():
    loader = stream(numbered(50), steps_per_epoch=3).train_dataloader()
    epochs = [list(loader) for _ in range(12)]
    assert {len(loader), *map(len, epochs)} == {3}
    numbers = numbers_in(itertools.chain(*epochs))
    assert sorted(numbers[:50]) == sorted(numbers[50:100]) == list(range(50))
    assert numbers[:50] != numbers[50:100]


class NeverEnding:
    def __iter__(self):
        return itertools.cycle(labelled(7))


def test_a_source_that_never_ends():
    model = fit(stream(NeverEnding(), steps_per_epoch=4), model=Toy(2000), max_epochs=2)
    assert len(model.seen) == 8


def test_loss_scale_is_in_proportion_to_the_targets():
    data = Seq2SeqDataModule(pairs(300), streaming=True, tokenizer=words(), batching=MaxTokens(200), buffer_size=100)
    batches = list(data.train_dataloader())
    per_token = [batch.loss_scale / (batch["labels"] != -100).sum().item() for batch in batches]
    assert per_token == pytest.approx([per_token[0]] * len(batches))
    assert sum(batch.loss_scale for batch in batches) / len(batches) == pytest.approx(1, abs=0.2)


def test_a_streamed_mix_keeps_its_shares_in_every_epoch():
    mix = Mix({"long": labelled(900, longest=40), "short": labelled(70, longest=5)}, weights={"short": 3, "long": 7})
    loader = stream(mix, steps_per_epoch=300, buffer_size=4000, batching=MaxTokens(200)).train_dataloader()
    for _ in range(3):
        counts = Counter(name for batch in loader for name in batch.corpus)
        assert counts["short"] / counts.total() == pytest.approx(0.3, abs=0.01)


def test_filters_apply_and_are_logged(caplog):
    rows = labelled(60)
    batches = list(stream(rows, max_length=10, overlong="drop").train_dataloader())
    kept = [number for number, row in enumerate(rows) if len(row["text"].split()) <= 10]
    assert rows_in(batches) == kept
    assert f"{60 - len(kept)} dropped for a text over max_length=10" in caplog.messages[-1]
    with pytest.raises(ValueError, match="leave none"):
        list(stream(rows, min_length=99, steps_per_epoch=1).train_dataloader())


def test_a_row_over_the_budget_is_named_when_it_comes():
    path = write_csv("long.csv", [*labelled(30), {"text": "w1 " * 99, "label": "a"}])
    with pytest.raises(ValueError, match=r"long.csv, line 32: the row has 99 tokens"):
        list(stream(path, max_length=None).train_dataloader())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": None}, "vocabulary takes a pass over the data.*tokenizer="),
        ({"classes": None}, "classes takes a pass over the data.*classes="),
        ({"train": Mix({"a": labelled(3)}, weights=[1])}, "needs steps_per_epoch"),
        ({"train": Mix({"a": labelled(3)}, temperature=2), "steps_per_epoch": 1}, "needs weights"),
    ],
)
def test_what_needs_a_pass_over_the_data_must_be_given(options, message):
    with pytest.raises(ValueError, match=message):
        stream(**{"train": labelled(3)} | options).setup("fit")
