from pathlib import Path

import numpy as np
import pytest

from lightning_text_buckets import (
    BatchingPolicy,
    Buckets,
    CausalLMDataModule,
    ClassificationDataModule,
    FixedSize,
    MaxTokens,
    Mix,
    NamedSets,
    Packed,
    Seq2SeqDataModule,
    SortedPool,
)
from lightning_text_buckets.report import sharing
from tests.toys import labelled, pairs, prompted


def of_lengths(*words):
    return [{"text": " ".join(["w"] * count), "label": "a"} for count in words]


@pytest.mark.parametrize("train", [pairs(300), Mix({"a": pairs(250), "b": pairs(50, seed=1)}, temperature=3)])
def test_the_figures_are_those_of_the_loader(train):
    data = Seq2SeqDataModule(train, batching=MaxTokens(128), seed=3)
    chosen = data.report().policies[0]
    batches = list(data.train_dataloader())
    padded = [batch["input_ids"].numel() + batch["labels"].numel() for batch in batches]
    real = sum(int(lengths.sum()) for batch in batches for lengths in batch.lengths.values())
    assert (chosen.steps, chosen.largest_batch) == (len(batches), max(padded))
    assert chosen.step_efficiency == pytest.approx(real / sum(padded))
    assert chosen.distinct_shapes == len({(batch["input_ids"].shape, batch["labels"].shape) for batch in batches})


def test_the_tokens_that_sharing_saves_are_those_of_the_loader_and_are_foretold(monkeypatch):
    data = CausalLMDataModule(prompted(300), batching=Packed(256, share_prefixes=True))
    batches, report = list(data.train_dataloader()), data.report()
    tokens = sum(int(batch.lengths["text"].sum()) for batch in batches)
    saved = 1 - sum(int((batch.segment_ids > 0).sum()) for batch in batches) / tokens
    assert report.policies[0].shared == pytest.approx(saved)
    assert 0.9 < report.policies[0].step_efficiency <= 1
    assert report.saving.endswith(f"Shared prefixes save {saved:.0%} of the tokens.")
    for most_tokens in tokens, tokens // 2:
        monkeypatch.setattr(sharing, "_MOST_TOKENS", most_tokens)
        padded = CausalLMDataModule(prompted(300), batching=MaxTokens(256))
        assert padded.report().shareable == pytest.approx(saved, abs=0.06)
        assert "batching=shared_prefixes" in padded.describe_saving(1)


def test_sharing_is_not_suggested_where_it_saves_little():
    texts = [{"text": row["prompt"], "label": "a"} for row in prompted(50)]
    assert "prefix" not in ClassificationDataModule(texts).describe_saving(1)
    assert "prefix" not in CausalLMDataModule(texts, text="text").describe_saving(1)
    asked = CausalLMDataModule(texts, text="text", batching=Packed(share_prefixes=True))
    assert "save 0% of the tokens. Rows share only a common beginning that is not learned" in asked.describe_saving(1)


def test_mate_repeat_is_1_where_batches_never_change():
    data = ClassificationDataModule(labelled(300), batching=MaxTokens(128, shuffle=False))
    chosen, *_, random = data.report().policies
    assert chosen.mate_repeat == 1
    assert random.mate_repeat < 0.1


@pytest.mark.parametrize("batching", [MaxTokens(128), FixedSize(12), SortedPool(12), Buckets(4, max_tokens=128)])
def test_every_policy_is_compared_at_about_the_same_number_of_steps(batching):
    report = ClassificationDataModule(labelled(900), batching=batching).report(world_size=4)
    chosen, *others, random = report.policies
    assert chosen.policy == batching
    assert {type(each.policy) for each in report.policies} == {MaxTokens, Buckets, SortedPool, FixedSize}
    assert all(each.steps == pytest.approx(chosen.steps, rel=0.3) for each in report.policies)
    assert all(each.step_efficiency > random.step_efficiency for each in others)
    assert f"{1 - chosen.step_efficiency:.1%}" in report.saving


def test_lengths_losses_and_unknown_tokens_are_counted():
    val = NamedSets({"new": [{"text": "w x y", "label": "a"}]})
    data = ClassificationDataModule(of_lengths(1, 2, 3, 4, 20), val=val, min_length=3, max_length=8)
    report = data.report()
    field = report.fields["text"]
    assert (report.rows, *report.dropped.values(), *report.truncated.values()) == (4, 1, 1)
    assert np.flatnonzero(field.histogram).tolist() == [3, 4, 5, 21]  # with EOS
    assert [field.length_at(share) for share in (0, 0.5, 1)] == [3, 4, 21]
    assert report.tokens_lost == 13
    assert field.unknown == {"train": 0, "val 'new'": 0.5}


class Singles(BatchingPolicy):
    def group(self, lengths, rng):
        return [[row] for row in range(len(lengths))]


def test_names_stay_text_in_the_table_and_the_plot():
    name = r"[/bold] $\nosuch$"
    report = ClassificationDataModule(of_lengths(1), val=NamedSets({name: of_lengths(1)}), batching=Singles()).report(2)
    assert "[/bold]" in str(report)
    assert "shapes" in str(report)
    assert "Singles(), yours" in str(report)
    report.plot("report.png")
    assert Path("report.png").read_bytes().startswith(b"\x89PNG")


def test_what_cannot_be_reported_is_refused():
    with pytest.raises(ValueError, match="world_size must be"):
        ClassificationDataModule(labelled(5)).report(0)
    with pytest.raises(ValueError, match="takes a pass over the data"):
        ClassificationDataModule(labelled(5), streaming=True).report()
    with pytest.raises(ValueError, match="takes a train split"):
        ClassificationDataModule(test=labelled(5)).report()
