"""From files to steps."""

import json
from pathlib import Path

import pytest

from lightning_text_buckets import CorpusError, EmbeddingDataModule, FixedSize, MaxTokens, Mix, Packed, Template
from tests.toys import sentences, write_csv


def write_jsonl(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def rows_of(data):
    """Each pair as the model gets it: its anchor, its positive and its sorted negatives."""
    found = []
    for batch in data.train_dataloader():
        for row in range(batch.num_rows):
            texts = [(batch[f"{key}_ids"][row], batch[f"{key.replace('input', 'attention')}_mask"][row])
                     for key in ("input", "positive", "negative") if f"{key}_ids" in batch]  # fmt: skip
            if others := batch.side.get("other_negatives"):
                texts += zip(others["input_ids"][row], others["attention_mask"][row], strict=True)
            anchor, positive, *negatives = (data.decode(ids[mask > 0]) for ids, mask in texts if mask.any())
            assert batch.side["text_keys"][row].count_nonzero() == 2 + len(negatives)
            found.append((anchor, positive, *sorted(negatives)))
    return sorted(found)


def test_lists_give_a_pair_for_each_positive_and_any_number_of_negatives(caplog):
    rows = [
        {"query": "a", "pos": ["b", "c d"], "neg": ["e", "f g h", " ", "i j"], "id": 7},
        {"query": "k", "pos": ["l"], "neg": [], "id": 8},
        {"query": "m", "pos": [], "neg": ["n"], "id": 9},
    ]
    columns = {"anchor": Template("q {query}"), "positive": Template("p {pos}"), "negatives": "neg"}
    data = EmbeddingDataModule(write_jsonl("rows.jsonl", rows), **columns, extras=["id"], min_length=1)
    negatives = "p e", "p f g h", "p i j"
    assert rows_of(data) == [("q a", "p b", *negatives), ("q a", "p c d", *negatives), ("q k", "p l")]
    (batch,) = data.train_dataloader()
    assert sorted(zip(batch.indices.tolist(), batch.extras["id"].tolist(), strict=True)) == [(0, 7), (0, 7), (1, 8)]
    assert "1 dropped for an empty positive" in caplog.text


def test_the_usual_columns_of_negatives_are_found_in_whichever_corpus_has_them():
    pair = {"anchor": "a", "positive": "b"}
    numbered = write_csv("numbered.csv", [pair | {"negative_1": "c", "negative_2": "d e"}])
    assert rows_of(EmbeddingDataModule(numbered)) == [("a", "b", "c", "d e")]
    assert rows_of(EmbeddingDataModule([pair | {"negative_0": "c", "negative_1": "d"}])) == [("a", "b", "c", "d")]
    assert rows_of(EmbeddingDataModule(numbered, negatives=[])) == [("a", "b")]
    for rows in [pair, pair | {"negative": "c"}], [pair | {"negative": "c"}, pair]:
        assert rows_of(EmbeddingDataModule(write_jsonl("some.jsonl", rows))) == [("a", "b"), ("a", "b", "c")]
    with pytest.raises(CorpusError, match="negatives"):
        rows_of(EmbeddingDataModule([pair | {"negatives": [{"text": "c"}]}]))
    with pytest.raises(CorpusError, match="line 2: the column of negatives holds lists that were saved as text"):
        rows_of(EmbeddingDataModule(write_csv("lists.csv", [pair | {"negatives": ["c", "d"]}])))
    mix = Mix({"pairs": write_csv("pairs.csv", [pair]), "triplets": [pair | {"negative": "c"}]})
    for negatives in None, "negative":
        assert rows_of(EmbeddingDataModule(mix, negatives=negatives)) == [("a", "b"), ("a", "b", "c")]
    with pytest.raises(CorpusError, match="negatve"):
        rows_of(EmbeddingDataModule(mix, negatives="negatve"))


def test_the_limit_on_length_holds_for_every_negative():
    rows = [{"anchor": "a", "positive": "b", "negatives": ["c", "d e f g h i", "j k l m n"]}]
    with pytest.raises(CorpusError, match=r"the negative has .* over max_length=4"):
        rows_of(EmbeddingDataModule(rows, max_length=4, overlong="error"))
    ((*_, short, first, second),) = rows_of(EmbeddingDataModule(rows, max_length=4))
    assert short == "c"
    assert 0 < len(first.split()) == len(second.split()) < 5


@pytest.mark.parametrize("mode", ["indexed", "mixed", "streamed"])
def test_a_step_has_no_text_twice_whatever_its_template_or_its_spaces(mode):
    texts = [f"{text} t{number}" for number, text in enumerate(sentences(96))]
    rows = [{"anchor": texts[row], "positive": texts[row // 4 * 4 - 1] + " " * (row % 2)} for row in range(96)]
    train = Mix({"a": rows[:64], "b": rows[64:]}, weights=[1, 1]) if mode == "mixed" else write_jsonl("a.jsonl", rows)
    tokenizer = EmbeddingDataModule(rows, anchor=Template("q {anchor}")).tokenizers["anchor"]
    options = {"anchor": Template("q {anchor}"), "streaming": mode == "streamed", "tokenizer": tokenizer}
    loader = EmbeddingDataModule(train, batch_size=4, **options).train_dataloader()
    for batch in [*loader, *loader]:
        step = [rows[row][side].strip() for row in batch.indices.tolist() for side in ("anchor", "positive")]
        assert len(set(step)) == len(step)


def test_val_fraction_keeps_the_pairs_of_an_anchor_together():
    rows = [{"anchor": f"a{row % 10}", "positive": f"p{row}"} for row in range(40)]
    data = EmbeddingDataModule(rows, val_fraction=0.3)
    train, val = ({row % 10 for batch in loader for row in batch.indices.tolist()}
                  for loader in (data.train_dataloader(), data.val_dataloader()))  # fmt: skip
    assert (len(val), train & val) == (3, set())


@pytest.mark.parametrize("options", [{"val_fraction": 0.3}, {"fold": (1, 3)}])
def test_no_pair_is_validated_on_that_was_trained_on_the_other_way_round(options):
    """Texts form chains of five, in which each is the anchor of its neighbours."""
    rows = [
        {"anchor": f"t{at}", "positive": [f"t{other}" for other in (at - 1, at + 1) if other // 5 == at // 5]}
        for at in range(50)
    ]
    data = EmbeddingDataModule(rows, **options)
    train, val = ({row // 5 for batch in loader for row in batch.indices.tolist()}
                  for loader in (data.train_dataloader(), data.val_dataloader()))  # fmt: skip
    assert (len(train), len(val)) == (7, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must"),
        ({"embed": "query"}, "embed must"),
        ({"anchor": ["anchor", "positive"]}, "anchor takes one column"),
        ({"anchor": "several"}, r"row 0: anchor must be a text, got the list \['c', 'd'\]"),
        ({"positive": Template("{anchor} {positive}"), "negatives": "several"}, "must look like the positives"),
        ({"tokenizer": {"anchor": "a/b", "positive": "c/d"}}, "one for all fields"),
        ({"batching": FixedSize(64)}, "give the DataModule batch_size="),
        ({"batching": Packed(share_prefixes=True)}, "cannot share prefixes"),
        ({"batching": MaxTokens(field="anchor")}, "may not name a field"),
    ],
)
def test_what_is_wrong_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        rows_of(EmbeddingDataModule([{"anchor": "a", "positive": "b", "several": ["c", "d"]}], **options))
