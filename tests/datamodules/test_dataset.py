"""What the loaders of a `DatasetDataModule` hand out, and what it refuses."""

import multiprocessing
import os
import random
import signal
import time

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F
from transformers import BatchEncoding

from lightning_text_buckets import Buckets, DatasetDataModule, FixedSize, MaxTokens, NamedSets, Packed, PadCollate
from tests.speech import Clips, clip_data, count_frames
from tests.toys import rows_in

LENGTHS = Clips().lengths


@pytest.mark.parametrize("lengths", [count_frames, {"train": count_frames}, {"train": LENGTHS.tolist()}, LENGTHS])
def test_each_row_comes_once_within_the_budget(lengths):
    clips = Clips()
    data = clip_data(clips, lengths=lengths)
    data.setup()
    batches = list(data.train_dataloader())
    assert rows_in(batches) == list(range(60))
    assert len(clips.read) == (120 if callable(lengths["train"] if type(lengths) is dict else lengths) else 60)
    for batch in batches:
        assert batch["name"] == [f"clip {row}" for row in batch.indices]
        assert batch.lengths[0].tolist() == LENGTHS[batch.indices.numpy()].tolist()
        assert batch["frames"].shape[:2].numel() <= 100
        assert batch.loss_scale == pytest.approx(batch.num_rows / 60 * len(batches))


SIDES = np.stack([LENGTHS, LENGTHS[::-1]], axis=1)
PAIRS = [{"source": [1] * source, "target": [2] * target} for source, target in SIDES]


@pytest.mark.parametrize(
    ("lengths", "field"),
    [
        (lambda pair: {name: len(ids) for name, ids in pair.items()}, "target"),
        (lambda pair: (len(pair["source"]), len(pair["target"])), 1),
        ({"train": {"source": SIDES[:, 0], "target": SIDES[:, 1]}}, "target"),
        ({"source": SIDES[:, 0], "target": SIDES[:, 1]}, "target"),
        ({"train": torch.from_numpy(SIDES)}, 1),
    ],
)
def test_each_field_has_its_budget_and_is_checked(lengths, field):
    pairs = list(PAIRS)
    loader = clip_data(pairs, lengths=lengths, batching=MaxTokens(200, per_field={field: 60})).train_dataloader()
    for batch in loader:
        assert batch["target"].numel() <= 60
        assert batch.lengths[field].tolist() == (batch["target"] == 2).sum(1).tolist()
    pairs[7] = pairs[7] | {"target": [2] * 45}
    with pytest.raises(ValueError, match=rf"train\[7\] came out with a length of 45 in field {field!r}"):
        list(loader)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("lengths", [count_frames, {"train": LENGTHS}])
def test_an_example_may_shrink_but_not_grow(lengths, workers):
    clips = Clips()
    loader = clip_data(clips, lengths=lengths, num_workers=workers).train_dataloader()
    clips.lengths -= 2
    assert rows_in(loader) == list(range(60))
    clips.lengths[17] += 3
    with pytest.raises(ValueError, match=rf"train\[17\] came out with a length of {LENGTHS[17] + 1}, but"):
        list(loader)


@pytest.mark.parametrize("form", [lambda n: torch.zeros(80, n), lambda n: ([0] * n, 1), lambda n: [np.zeros(n), [1]]])
def test_given_lengths_that_are_all_too_short_are_found_in_any_form_of_example(form):
    data = clip_data([form(n + 2) for n in LENGTHS], lengths={"train": LENGTHS}, collate=lambda rows: {"rows": rows})
    with pytest.raises(ValueError, match="came out with a length"):
        next(iter(data.train_dataloader()))


def test_the_number_of_features_does_not_pass_for_a_length():
    clips = [{"frames": torch.zeros(frames, 80)} for frames in (70, 75, 85)]
    data = clip_data(clips, lengths={"train": [70, 75, 80]}, batching=FixedSize(1, shuffle=False))
    with pytest.raises(ValueError, match=r"train\[2\] came out with a length of 85"):
        list(data.train_dataloader())


ALIKE = (LENGTHS * np.random.default_rng(0).uniform(0.6, 1.3, 60)).astype(int)


def test_given_lengths_that_no_axis_has_are_compared_with_the_longest_that_varies():
    clips = [{"audio": torch.zeros(99, n), "labels": [1] * (m // 2)} for n, m in zip(LENGTHS, ALIKE, strict=True)]
    assert rows_in(clip_data(clips, lengths=LENGTHS + 3, collate=lambda _: {}).train_dataloader()) == list(range(60))
    with pytest.raises(ValueError, match=r"compared with example\['audio'\].shape\[1\].*check_lengths=False"):
        next(iter(clip_data(clips, lengths=LENGTHS // 2).train_dataloader()))


def test_a_bound_on_a_field_is_compared_with_the_entry_of_its_name():
    bounds = {"source": SIDES[:, 0] + 1, "target": SIDES[:, 1] + 1}
    assert rows_in(clip_data(PAIRS, lengths=bounds).train_dataloader()) == list(range(60))


def test_lengths_that_cannot_be_checked_are_refused():
    with pytest.raises(ValueError, match=r"would go unnoticed.*check_lengths=False"):
        next(iter(clip_data(PAIRS, lengths=SIDES + 1).train_dataloader()))


@pytest.mark.parametrize("example", [{"path": "a.wav"}, ("a.wav", 3)], ids=str)
def test_an_example_that_only_names_its_file_has_no_length_to_check(example):
    data = clip_data([example] * 60, lengths=LENGTHS, collate=lambda _: {})
    assert rows_in(data.train_dataloader()) == list(range(60))


def test_the_check_names_what_it_compared_and_can_be_turned_off():
    with pytest.raises(ValueError, match=r"compared with example\['frames'\].shape\[0\].*check_lengths=False"):
        list(clip_data(lengths=LENGTHS - 1).train_dataloader())
    assert rows_in(clip_data(lengths=LENGTHS - 1, check_lengths=False).train_dataloader()) == list(range(60))


def collate_with_noise(clips):
    return PadCollate()(clips) | {"noise": torch.rand(2)}


def draws_by_row(loader):
    return {
        row: (*draws, *batch["noise"].tolist())
        for batch in loader
        for row, draws in zip(batch.indices.tolist(), batch["draws"].tolist(), strict=True)
    }


def augmented(**options):
    return clip_data(Clips(augment=True), val=Clips(augment=True), collate=collate_with_noise, **options)


def test_augmentation_follows_the_seed_the_epoch_and_the_row_alone():
    loader, with_workers = augmented().train_dataloader(), augmented(num_workers=2).train_dataloader()
    epochs = [draws_by_row(loader) for _ in range(2)]
    assert [list(draws_by_row(with_workers).items()) for _ in range(2)] == [list(each.items()) for each in epochs]
    other_batches = draws_by_row(augmented(batching=FixedSize(7)).train_dataloader())
    assert all(other_batches[row][:3] == epochs[0][row][:3] for row in range(60))

    val = augmented().val_dataloader()
    assert draws_by_row(val) == draws_by_row(val)
    passes = [*epochs, draws_by_row(augmented(seed=1).train_dataloader()), draws_by_row(val)]
    assert len({draw for each in passes for draws in each.values() for draw in draws[:3]}) == 4 * 60 * 3


@pytest.mark.parametrize("workers", [0, 1])
def test_the_global_generators_are_left_to_the_model(workers):
    def draw_between(batches):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002
        return [(random.random(), np.random.rand(), torch.rand([]).item()) for _ in batches()]  # noqa: NPY002

    drawn = draw_between(augmented(num_workers=workers).train_dataloader)
    assert drawn == draw_between(lambda: drawn)


def failing(fault):
    def collate(clips):
        if any(clip["name"] == "clip 17" for clip in clips):
            fault()
        return {}

    return collate


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("fault", "raised"), [(lambda: 1 / 0, ZeroDivisionError), (iter(()).__next__, RuntimeError)])
def test_an_error_reaches_the_consumer_with_its_rows(fault, raised, workers):
    with pytest.raises(raised, match=r"while collating the examples \[.*\b17\b.*\] of train"):
        list(clip_data(collate=failing(fault), num_workers=workers).train_dataloader())


def test_a_worker_that_is_killed_is_an_error():
    kill_itself = failing(lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(clip_data(collate=kill_itself, num_workers=1).train_dataloader())


def test_workers_end_with_a_pass_that_is_left():
    before = set(multiprocessing.active_children())
    batches = iter(clip_data(lengths={"train": LENGTHS}, num_workers=2).train_dataloader())
    next(batches)
    workers = set(multiprocessing.active_children()) - before
    assert len(workers) == 2
    del batches
    deadline = time.monotonic() + 30
    while any(worker.is_alive() for worker in workers):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def pad_to_widths(rows, widths):
    ids = torch.stack([F.pad(torch.tensor(row.pop("ids")), (0, widths[0]), value=-100)[: widths[0]] for row in rows])
    return {"labels": ids}


class Sequences:
    def __len__(self):
        return 60

    def __getitem__(self, row):
        return {"ids": [row + 1] * LENGTHS[row]}


def sequences(batching, **options):
    return clip_data(Sequences(), lengths={"train": LENGTHS}, collate=pad_to_widths, batching=batching, **options)


STATIC = Buckets(2, batch_size=7, static_shapes=True)


def test_static_shapes_are_filled_with_rows_that_do_not_count():
    batches = list(sequences(STATIC).train_dataloader())
    assert rows_in(batches) == list(range(60))
    assert len({batch["labels"].shape for batch in batches}) == 2
    assert any(batch.num_rows < 7 for batch in batches)
    for batch in batches:
        assert batch.row_mask.tolist() == (batch["labels"][:, 0] != -100).tolist()
        assert batch.row_mask.sum() == batch.num_rows == batch.num_targets
        assert len(batch.lengths[0]) == 7
    with pytest.raises(ValueError, match="collate needs a parameter called widths"):
        clip_data(batching=STATIC)


@pytest.mark.parametrize("batching", [MaxTokens(100), STATIC])
@pytest.mark.parametrize("targets", [None, lambda row: len(row["ids"]), {"train": LENGTHS}])
@pytest.mark.parametrize("losses", [lambda ids: ids, torch.flatten, lambda ids: ids[:, 0]])
def test_reduce_gives_the_mean_over_the_targets_of_the_epoch(batching, targets, losses):
    batches = list(sequences(batching, targets=targets).train_dataloader())
    mean = np.mean([batch.reduce(losses(batch["labels"].float())).item() for batch in batches])
    assert mean == pytest.approx(np.average(np.arange(1, 61), weights=None if targets is None else LENGTHS))
    assert np.mean([batch.loss_scale for batch in batches]) == pytest.approx(1)


def test_reduce_weighs_a_row_by_its_targets_however_its_labels_are_padded():
    (batch,) = clip_data([{"labels": [1]}, {"labels": [1, 1, 1]}], lengths=lambda row: 3).train_dataloader()
    assert batch.reduce(torch.ones(2)) == 1
    for losses in torch.ones([]), torch.ones(2, 5):
        with pytest.raises(ValueError, match="reduce takes losses"):
            batch.reduce(losses)


def test_reduce_leaves_out_the_mean_of_a_row_with_no_targets():
    data = clip_data([{"labels": [1] * n} for n in (0, 2)], lengths=[2, 2], targets=[0, 2], check_lengths=False)
    (batch,) = data.train_dataloader()
    assert batch.reduce(torch.tensor([torch.nan, 3])[batch.indices]) == 3


def test_a_hugging_face_dataset_and_batch_encoding():
    table = datasets.Dataset.from_dict({"input_ids": [[1] * n for n in LENGTHS], "length": LENGTHS})

    def collate(rows):
        return BatchEncoding(PadCollate()(rows) | {"use_cache": False, "nested": {"ids": [torch.ones(1)]}})

    for lengths in lambda row: len(row["input_ids"]), {"train": table["length"]}:
        batches = list(clip_data(table, lengths=lengths, collate=collate, num_workers=1).train_dataloader())
        assert rows_in(batches) == list(range(60))
    moved = dict(**batches[0].to("meta"))
    assert (moved["input_ids"].is_meta, moved["nested"]["ids"][0].is_meta, moved["use_cache"]) == (True, True, False)


def test_prediction_needs_no_targets_and_has_its_own_policy_and_the_transform():
    options = {"predict": [{"frames": [1]}] * 5, "eval_batching": FixedSize(2), "targets": lambda clip: clip["labels"]}
    data = clip_data(transform=lambda batch: (batch.split, batch.num_targets), **options)
    assert sorted(data.predict_dataloader()) == [("predict", 1), ("predict", 2), ("predict", 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "train.csv"}, "train must be one map-style dataset"),
        ({"train": iter([1])}, "train must be one map-style dataset"),
        ({"train": {"train": Clips()}}, "train must be one map-style dataset"),
        ({"val": NamedSets({"a": [{"text": "a"}]})}, "val must be one map-style dataset"),
        ({"train": []}, "train has no examples"),
        ({"train": pd.DataFrame({"frames": [1]})}, "train must be one map-style dataset"),
        ({"lengths": LENGTHS, "val": Clips()}, "lengths must be a function of an example, or a mapping by split"),
        ({"lengths": {"train": LENGTHS, "dev": LENGTHS}}, r"got the keys \['train', 'dev'\]"),
        ({"lengths": {"train": LENGTHS}, "val": Clips()}, "lengths has nothing for val"),
        ({"lengths": {"train": LENGTHS[1:]}}, r"each of the 60 examples of train.*\[59\]"),
        ({"lengths": {"train": LENGTHS / 2}}, "float64"),
        ({"lengths": {"train": -LENGTHS}}, r"integers from 0, got -\d+ for train\[0\]"),
        ({"lengths": lambda clip: 1.5}, r"lengths must give integers from 0, got 1.5 for train\[0\]"),
        ({"lengths": lambda clip: [1] * (clip["labels"] + 1)}, r"same fields.*train\[1\]"),
        ({"lengths": lambda clip: int(clip["name"])}, r"while calling lengths on train\[0\]"),
        ({"targets": lambda clip: None}, "targets must give integers"),
        ({"collate": None}, "collate must be a function"),
        ({"collate": tuple}, "collate must return a mapping"),
        ({"collate": str}, "collate must return a mapping"),
        ({"num_workers": -1}, "num_workers must be"),
        ({"batching": Packed(128)}, "needs a parameter called sequences"),
        ({"batching": Packed(128, width=None)}, "its 'frames' has a line for each row"),
        ({"batching": MaxTokens(30)}, rf"train\[{LENGTHS.argmax()}\]: the row has 39 .* drop long rows\.$"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        list(clip_data(**options).train_dataloader())


def test_nothing_is_read_until_it_is_needed():
    train, test = Clips(), Clips()
    data = DatasetDataModule(train, test=test, lengths=count_frames, collate=PadCollate())
    data.setup("test")
    data.test_dataloader()
    assert (train.read, test.read) == ([], list(range(60)))


def pack_ids(examples, sequences, widths):
    labels = torch.full((len(sequences), widths[0]), -100)
    for line, rows in zip(labels, sequences, strict=True):
        joined = torch.tensor([id_ for ids in examples[rows] for id_ in ids], dtype=torch.long)
        line[: len(joined)] = joined
    return {"labels": labels}


@pytest.mark.parametrize("policy", [Packed(128), Packed(128, width=None), Packed(128, width=40, static_shapes=True)])
def test_packed_rows_come_once_within_the_budget_and_weigh_by_their_labels(policy):
    examples = [[row] * length for row, length in enumerate(LENGTHS)]
    data = DatasetDataModule(examples, examples, lengths=len, targets=len, collate=pack_ids, batching=policy)
    for loader, packed in (data.train_dataloader(), True), (data.val_dataloader(), False):
        batches = list(loader)
        assert rows_in(batches) == list(range(60))
        assert all(batch.packed == packed and batch["labels"].numel() <= 128 for batch in batches)
        mean = np.mean([batch.reduce(batch["labels"].float()) for batch in batches])
        assert mean == pytest.approx(np.concatenate(examples).mean())
    assert not policy.static_shapes or {batch["labels"].shape for batch in data.train_dataloader()} == {(3, 40)}
