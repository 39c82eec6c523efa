"""Where a loader goes on after an error, an edit of its stream, or `set_epoch`."""

import itertools
import json
from pathlib import Path

import pytest

from lightning_text_buckets import ClassificationDataModule, MaxTokens, Mix
from tests.releases.cases import vocabulary
from tests.toys import labelled, write_csv


def loader_of(train, **options):
    defaults = {"tokenizer": vocabulary(), "classes": list("abc"), "batching": MaxTokens(80), "streaming": True}
    return ClassificationDataModule(train, **defaults | options).train_dataloader()


def rows_of(batches):
    return [batch.indices.tolist() for batch in batches]


class Unreliable:
    """Rows that cannot be read for some passes."""

    def __init__(self, failing=()):
        self.failing, self.passes = failing, 0

    def __iter__(self):
        self.passes += 1
        if self.passes in self.failing:
            raise OSError("the disk is gone")
        return iter(labelled(40))


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("failing", [{3}, {4, 5, 6}, {3, 7}], ids=str)
def test_an_endless_stream_goes_on_where_an_error_stopped_it(failing, sets_epoch, mixed):
    def read(source):
        train = Mix({"a": source, "b": labelled(30, seed=1)}, weights=[3, 1]) if mixed else source
        loader, epochs, errors = loader_of(train, steps_per_epoch=7, buffer_size=16), [[]], 0
        while len(epochs) <= 12:
            if sets_epoch:
                loader.sampler.set_epoch(len(epochs) - 1)
            try:
                for batch in loader:
                    epochs[-1].append(batch.indices.tolist())
                epochs.append([])
            except OSError:
                errors += 1
        return epochs, errors

    epochs, errors = read(Unreliable(failing))
    assert errors == len(failing)
    assert epochs == read(Unreliable())[0]


def state_after_two_batches(loader):
    list(itertools.islice(loader, 2))
    return json.loads(json.dumps(loader.state_dict()))


def resumed(state, train, **options):
    loader = loader_of(train, **options)
    loader.load_state_dict(state)
    return rows_of(loader)


@pytest.mark.parametrize("column", ["text", "label"])
def test_any_edit_of_the_saved_buffer_is_refused(column):
    rows = labelled(40)
    state = state_after_two_batches(loader_of(write_csv("a.csv", rows)))
    assert resumed(state, "a.csv") == rows_of(loader_of("a.csv"))[2:]
    for number, row in enumerate(rows):
        other = row["text"].replace("w", "v", 1) if column == "text" else "abc"[(number + 1) % 3]
        write_csv("a.csv", [*rows[:number], row | {column: other}, *rows[number + 1 :]])
        with pytest.raises(ValueError, match="stream has changed"):
            resumed(state, "a.csv")


@pytest.mark.parametrize("steps_per_epoch", [None, 50])
def test_a_stream_that_now_ends_before_the_saved_buffer_is_refused(steps_per_epoch):
    options = {"buffer_size": 2, "steps_per_epoch": steps_per_epoch, "batching": MaxTokens(80, shuffle=False)}
    state = state_after_two_batches(loader_of(write_csv("a.csv", labelled(40)), **options))
    write_csv("a.csv", labelled(2))
    with pytest.raises(ValueError, match=r"a\.csv has changed"):
        resumed(state, "a.csv", **options)


def test_a_state_with_only_a_sample_of_the_text_names_an_edit_as_a_cause():
    rows, options = labelled(40), {"batching": MaxTokens(80, shuffle=False)}
    state = state_after_two_batches(loader_of(write_csv("a.csv", rows), **options))
    state["buffers"][0]["text_digest"] = None
    Path("a.csv").write_text(Path("a.csv").read_text().replace(rows[1]["text"], "w1 " * 40))
    with pytest.raises(ValueError, match=r"text was edited.*NumPy"):
        resumed(state, "a.csv", **options)


@pytest.mark.parametrize("options", [{"streaming": False}, {}, {"steps_per_epoch": 4}], ids=str)
@pytest.mark.parametrize("taken", [0, 2, None])
@pytest.mark.parametrize("epoch", [0, 1, 5])
def test_the_state_after_set_epoch_is_that_of_the_next_pass(options, taken, epoch):
    loader = loader_of(labelled(40), **options)
    list(itertools.islice(loader, taken))
    loader.sampler.set_epoch(epoch)
    assert resumed(loader.state_dict(), labelled(40), **options) == rows_of(loader)
