import json
from collections import Counter
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given, strategies as st

from lightning_text_buckets import CorpusFile, FixedSize, OrderedPredictions, TokenClassificationDataModule, TokenIds
from tests.ranks import make_trainer
from tests.toys import write_csv

SENTENCES = [
    {"words": ["#1", "Ada", "Byron", "'s", "."], "tags": ["O", "B-PER", "I-PER", "O", "O"]},
    {"words": ["#", "Rome", '"'], "tags": ["O", "B-LOC", "O"]},
]
LETTERS = TokenIds(256, encode=lambda word: list(word.strip().encode()), decode=lambda ids: bytes(ids).decode())


def read_back(data, loader):
    """Each sentence's words and tags, put together from the batches."""
    words, tags = {}, {}
    for batch in loader:
        for row, sentence in enumerate(batch.indices.tolist()):
            for label, word in zip(batch["labels"][row], batch.word_ids[row].tolist(), strict=True):
                if label >= 0:
                    assert word not in words.setdefault(sentence, {})
                    words[sentence][word] = batch["input_ids"][row][batch.word_ids[row] == word]
                    tags.setdefault(sentence, {})[word] = data.classes[label]
    return [
        {
            "words": [data.decode(ids) for _, ids in sorted(words[at].items())],
            "tags": [tag for _, tag in sorted(tags[at].items())],
        }
        for at in sorted(words)
    ]


def conll(line, between="\n", before=""):
    return before + between.join(
        "".join(line.format(*pair) for pair in zip(*row.values(), strict=True)) for row in SENTENCES
    )


FILES = {
    "plain.conll": conll("{}\t{}\n"),
    "spaces.txt": conll("{}  X {} \r\n", " \r\n\r\n-DOCSTART- -X- O\r\n\r\n", "-DOCSTART- -X- O\n\n"),
    "comments.tsv": conll("{}\t{}\n", "\t\n# newdoc\n# text = a\tb\n", "# sent_id = 1\n"),
    "wide.iob": conll("{} _ _ {}\n", "\n# id 7\tdomain=en\n", "# sent_id = 1\n"),
    "tree.conllu": conll("1\t{}\t_\t{}\t_\t_\t_\t_\t_\t_\n", "\n1-2\tx" + "\t_" * 8 + "\n", "# text = a\n"),
    "named.tsv": conll("x\t{} \t{}\tx\n", before="id\tWords\ttags\tnote\n"),
    "joined.txt": conll("{} {}\n", "\nwords tags\n", "\ufeffwords tags\n"),
    "comments.txt": conll("{} {}\n", "\n# newpar\n", "# newdoc\n").replace("#1 ", "#1\t"),
    "ids.txt": conll("{} _ _ {}\n", "\n# id 8 domain=en\n", "# id 7 domain=en\n"),
    "sheet.csv": conll("{};{}\r\n", ";\r\n", "words;tags\r\n").replace('"', '""""'),
    "quoted.tsv": conll('"{}"\t"{}"\n').replace('"""', '""""'),
    "bare.csv": conll("{},{}\n").replace('"', '""""'),
    "lists.jsonl": "\n".join(map(json.dumps, SENTENCES)),
    "header.tsv": "words\ttags\n" + "\n".join("\t".join(map(" ".join, row.values())) for row in SENTENCES),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", [*FILES, "saved lists", "aligned", "memory"])
def test_every_layout_gives_the_same_sentences(name):
    for file, text in FILES.items():
        Path(file).write_bytes(text.encode())
    for key in "words", "tags":
        Path(key).write_text("\n".join(" ".join(row[key]) for row in SENTENCES))
    others = {"saved lists": write_csv("lists.csv", SENTENCES), "aligned": {"words": "words", "tags": "tags"}}
    data = TokenClassificationDataModule((others | {"memory": SENTENCES}).get(name, name), tokenizer=LETTERS)
    assert data.classes == ["O", "B-LOC", "B-PER", "I-PER"]
    assert read_back(data, data.train_dataloader()) == SENTENCES


@pytest.mark.parametrize(
    ("split", "options"),
    [
        ("Ada\nwrote\n\nto\nLord\nByron", {}),
        ("Ada\nwrote\n\nto\nLord\nByron", {"words": 1, "tags": 3}),
        ("Ada\nwrote\n\nto\nLord\nByron", {"words": "tokens", "tags": "ner"}),
        ("Ada wrote\nto Lord Byron\n", {}),
        ("ner token\nO Ada\nO wrote\n\nO to\nO Lord\nO Byron", {"words": "token", "header": True}),
        ("word\ttag\n\nAda\tO\nwrote\tO\n\nto\tO\nLord\tO\nByron\tO", {"header": True}),
        ([["Ada", "wrote"], ["to", "Lord", "Byron"]], {}),
        ([["Ada wrote", "O O"], ["to Lord Byron", "O O O"]], {}),
    ],
)
def test_every_layout_to_predict_gives_the_same_words(split, options):
    Path("new.txt").write_text(str(split))
    split = "new.txt" if isinstance(split, str) else split
    data = TokenClassificationDataModule(predict=split, classes=["O"], tokenizer=LETTERS, **options)
    (batch,) = data.predict_dataloader()
    rows = sorted(zip(batch.indices.tolist(), batch["input_ids"], batch.word_ids, strict=True))
    words = [[data.decode(ids[places == word]) for word in range(places.max() + 1)] for _, ids, places in rows]
    assert words == [["Ada", "wrote"], ["to", "Lord", "Byron"]]


def test_lines_to_predict_that_may_be_sentences_or_words_are_refused():
    Path("new.txt").write_text("Ada wrote\nByron read\n")
    with pytest.raises(ValueError, match="may be a sentence, or a word with its tags"):
        TokenClassificationDataModule(predict="new.txt", classes=["O"], tokenizer=LETTERS).setup("predict")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Ada B-PER -\nwrote O ann\n", "tags=1 or tags=2"),
        ("a O\n\n# two\nb O\n", "line 3: this is read as the word # with the tag 'two'"),
    ],
)
def test_doubts(text, message):
    Path("train.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        TokenClassificationDataModule("train.txt").setup("fit")


@given(
    st.lists(st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=9), min_size=1, max_size=5),
    st.integers(4, 12),
    st.sampled_from([None, 0, 1, 3]),
    st.booleans(),
)
def test_a_long_sentence_is_cut_between_words_and_each_is_a_target_once(sentences, limit, overlap, streaming):
    rows = [{"words": words, "tags": [word[0] for word in words]} for words in sentences]
    options = {"classes": list("abc"), "tokenizer": LETTERS, "max_length": limit, "overlap": overlap}
    options["streaming"] = streaming
    data = TokenClassificationDataModule([row | {"id": at} for at, row in enumerate(rows)], extras="id", **options)
    batches = list(data.train_dataloader())
    assert read_back(data, batches) == rows
    assert sum(batch.num_targets for batch in batches) == sum(map(len, sentences))
    assert all(batch["input_ids"].shape[1] <= limit and batch.extras["id"].equal(batch.indices) for batch in batches)


@pytest.mark.network
@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "FacebookAI/roberta-base"])
def test_wnut17_has_its_counts_and_the_labels_of_transformers(corpora, name):
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    path = corpora / "wnut17/wnut17train.conll"
    data = TokenClassificationDataModule(path, tokenizer=name, batching=FixedSize(1, shuffle=False))
    batches = list(data.train_dataloader())
    assert (len(batches), sum(batch.num_targets for batch in batches)) == (3394, 62730)
    sentences = [text.split("\n") for text in path.read_text().replace("\n\t\n", "\n\n").strip().split("\n\n")]
    for batch, lines in zip(batches[::7], sentences[::7], strict=True):
        words, tags = zip(*(line.split("\t") for line in lines), strict=True)
        encoded = theirs(list(words), is_split_into_words=True)
        word_ids = [-1 if word is None else word for word in encoded.word_ids()]
        firsts = zip([-1, *word_ids], word_ids, strict=False)
        assert batch["input_ids"].tolist() == [encoded["input_ids"]]
        assert batch.word_ids.tolist() == [word_ids]
        assert batch["labels"][0].tolist() == [
            -100 if word in (last, -1) else data.classes.index(tags[word]) for last, word in firsts
        ]


@pytest.mark.network
def test_a_word_with_no_token_keeps_its_tag(capsys):
    rows = [{"words": ["Paris", "\u200b", "unheard"], "tags": ["B-LOC", "O", "O"]}]
    TokenClassificationDataModule(rows, tokenizer="google-bert/bert-base-cased").preview()
    assert "⟦[CLS]⟧ Paris/B-LOC [UNK]/O un/O ⟦##" in capsys.readouterr().out


def test_class_labels_keep_their_names():
    datasets = pytest.importorskip("datasets")
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "ner": datasets.List(datasets.ClassLabel(names=["x", "O", "z"])),
    }
    rows = datasets.Dataset.from_dict({"tokens": [["a", "b"]], "ner": [[1, 0]]}, datasets.Features(features))
    data = TokenClassificationDataModule(rows, words="tokens", tags="ner", tokenizer=LETTERS)
    assert (data.classes, read_back(data, data.train_dataloader())[0]["tags"]) == (["x", "O", "z"], ["O", "x"])


def test_a_word_gets_what_was_predicted_at_its_first_token():
    class TagByLetter(pl.LightningModule):
        def predict_step(self, batch):
            return (batch["input_ids"] - ord("a")).clamp(min=0)

    rows, tags = [{"words": "ab cab b bca cc"}, {"words": ""}], OrderedPredictions()
    data = TokenClassificationDataModule(predict=rows, classes=list("abc"), tokenizer=LETTERS, max_length=5)
    make_trainer(callbacks=[tags]).predict(TagByLetter(), data)
    assert tags.predictions == [list("acbbc"), []]


def test_a_word_is_tagged_in_the_window_where_it_has_most_context():
    class Context(pl.LightningModule):
        def predict_step(self, batch):
            mask = batch["attention_mask"]
            return {"context": torch.minimum(mask.cumsum(1), mask.flip(1).cumsum(1).flip(1)) - 1}

    found, rows = OrderedPredictions(), [{"words": "a " * 14, "tags": "O " * 14}]
    data = TokenClassificationDataModule(rows, predict=rows, tokenizer=LETTERS, max_length=8, overlap=5)
    make_trainer(callbacks=[found]).predict(Context(), data)
    most = [max(min(word - start, start + 7 - word) for start in (0, 3, 6)) for word in range(14)]
    assert found.predictions == [{"context": most}]
    (batch,) = data.train_dataloader()
    assert Context().predict_step(batch)["context"][batch["labels"] >= 0].sum() == sum(most)


@pytest.mark.parametrize(("overlong", "expected"), [(None, ["abcd", "efg"]), ("truncate", ["abcd", "g"])])
def test_a_word_that_is_longer_than_a_window_is_cut_only_on_request(overlong, expected):
    options = {"tokenizer": LETTERS, "max_length": 4, "overlap": 0, "batching": FixedSize(1, shuffle=False)}
    data = TokenClassificationDataModule([{"words": "abcdef g", "tags": "a b"}], overlong=overlong, **options)
    assert [data.decode(batch)[0] for batch in data.train_dataloader()] == expected


def test_the_cache_tells_orders_of_the_classes_apart_and_training_drops_an_empty_sentence():
    rows = [{"words": "x y", "tags": "a b"}, {"words": "", "tags": ""}]
    for classes, labels in ("ab", [0, 1]), ("ba", [1, 0]):
        (batch,) = TokenClassificationDataModule(rows, classes=list(classes), tokenizer=LETTERS).train_dataloader()
        assert batch["labels"].tolist() == [labels]


def test_a_sentence_is_held_out_whole():
    data = TokenClassificationDataModule(
        [{"words": f"a b c{row}", "tags": "O O O"} for row in range(10)], fold=(0, 5), max_length=2
    )
    (batch,) = data.val_dataloader()
    assert list(Counter(batch.indices.tolist()).values()) == [3, 3]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (
            '{"words": ["a"], "tags": ["O"]}\n{"words": ["a", "b"], "tags": ["O"]}',
            {},
            "line 2: there are 2 words, but 1 tags",
        ),
        ("a O\n\nb O\nc\n", {}, "line 4: expected 2 columns"),
        ("a b\tO O\n", {}, "line 1: a tag has a space in it.*'tsv'"),
        ("1 a O\n2 b O\n3 c O\n4 d O\n", {}, "numbers the words. Pass words=1"),
        ("0 a O\n1 b O\n\n0 c O\n1 d O\n", {}, "numbers the words. Pass words=1"),
        ("O a\nB-PER b\n", {}, "the first column has the tags"),
        ("Token\tNER\na\tO\n", {}, "line 1: 'Token', 'NER' may be a header"),
        ("My corpus\n\nwords tags\na O\n", {}, "line 3: this looks like a header"),
        ("a\nb\n", {}, "no column 1 for `tags`"),
        ("a O\n", {"words": "tokens"}, "no column 'tokens' for `words`"),
        ("a O\n", {"extras": [1]}, "takes no extras="),
        ("a O\n\nb O\nc O\n", {"max_length": 2, "overlong": "error"}, "line 3: the text has 3 tokens"),
    ],
)
def test_refusals(text, options, message):
    Path("train.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        TokenClassificationDataModule(CorpusFile("train.txt"), **options).setup("fit")
