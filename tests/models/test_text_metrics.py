import unicodedata

import pytest
import sacrebleu
from hypothesis import given, strategies as st
from rouge_score.rouge_scorer import RougeScorer

from lightning_text_buckets import CharVocab, Seq2SeqDataModule, models
from lightning_text_buckets.tasks.seq2seq import metrics
from tests.models.pretrained import save_tiny
from tests.ranks import make_trainer
from tests.toys import pairs

CHINESE, JAPANESE, THAI = "今天的天气非常好。", "今日はとても良い天気です。", "วันนี้อากาศดีมาก"
ENGLISH = st.text("abAB01 .,'’-_&\n—", max_size=30)


def text_metrics(*arguments, **options):
    return {name: score for name, score in metrics.text_metrics(*arguments, **options).items() if name != "signatures"}


class Copier(models.TransformerSeq2Seq):
    def generate(self, input_ids, attention_mask):
        return input_ids


def perfect_score(text, **options):
    rows = [{"source": text, "target": text}]
    data = Seq2SeqDataModule(rows, test=rows, tokenizer=CharVocab())
    return make_trainer().test(Copier.from_data(data, width=8, **options), data, verbose=False)[0]["test/bleu"]


def test_perfect_chinese_scores_100_unless_a_tokenizer_is_chosen():
    assert perfect_score(CHINESE) == pytest.approx(100)
    assert perfect_score(CHINESE, bleu_tokenizer="13a") == 0


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (CHINESE + "我们用 Python 3.11 写程序", "zh"),
        (JAPANESE, "char"),
        (THAI, "char"),
        ("오늘 날씨가 정말 아주 좋다 그렇지 않니", "13a"),
        ("It’s a fine day — isn't it, Ann &amp; Bo?", "13a"),
    ],
)
def test_bleu_is_that_of_the_scripts_usual_tokenizer(text, name):
    expected = sacrebleu.corpus_bleu([text[2:]], [[text]], tokenize=name).score
    assert 0 < expected < 100
    assert text_metrics([text[2:]], [[text]], ["bleu"]) == {"bleu": pytest.approx(expected)}


def test_bleu_counts_the_characters_of_a_few_rows_among_english_ones():
    english = ["one two three four five"] * 9
    expected = sacrebleu.corpus_bleu([*english, " ".join(THAI[:-3])], [[*english, " ".join(THAI)]]).score
    found = text_metrics([*english, THAI[:-3]], [[text] for text in (*english, THAI)], ["bleu"])
    assert found == {"bleu": pytest.approx(expected)}


def test_chrf_uses_every_reference_of_rows_that_have_different_numbers():
    assert text_metrics(["a cat", "a dog"], [["the bird", "a cat"], ["a dog"]], ["chrf"]) == {"chrf": 100}


@given(ENGLISH, ENGLISH)
def test_rouge_on_english_is_that_of_rouge_score(text, reference):
    expected = RougeScorer(["rouge1", "rouge2", "rougeL"]).score(reference, text)
    assert text_metrics([text], [[reference]], ["rouge"]) == {name: each.fmeasure for name, each in expected.items()}


@pytest.mark.parametrize(
    ("text", "other"),
    [("bà má", "bá mà"), ("кошка спит", "собака"), ("猫在睡觉", "狗"), ("कि की", "कु कू"), ("ป่าไม้", "ป้า")],
)
def test_rouge_takes_the_best_reference_in_any_script_and_among_english(text, other):
    english = "a long and plain sentence in English " * 3
    found = text_metrics([text, other, english], [[other, text], [text], [english]], ["rouge"])
    shared = 1 / 3 if other == "ป้า" else 0  # the one vowel that stands by itself
    assert found == pytest.approx({"rouge1": (2 + shared) / 3, "rouge2": 2 / 3, "rougeL": (2 + shared) / 3})


def test_the_normal_form_changes_no_score():
    text = "Tôi yêu tiếng Việt 한국어 がんばる"
    found = text_metrics([unicodedata.normalize("NFD", text)], [[text]])
    assert found == pytest.approx({"bleu": 100, "chrf": 100, "rouge1": 1, "rouge2": 1, "rougeL": 1})


def test_a_pretrained_model_takes_it_too():
    folder = save_tiny("t5")
    rows = [{"source": "w1 w2 w3", "target": "w1w2w3"}]
    data = Seq2SeqDataModule(test=rows, tokenizer=folder)
    model = models.HuggingFaceModel.from_data(data, folder, bleu_tokenizer="char")
    model.generate_for = lambda batch: batch["input_ids"]
    assert make_trainer().test(model, data, verbose=False)[0]["test/bleu"] == pytest.approx(100)


def test_an_unknown_name_is_refused_at_once():
    with pytest.raises(ValueError, match=r"bleu_tokenizer must be one of.*'zh'"):
        models.TransformerSeq2Seq.from_data(Seq2SeqDataModule(pairs(3)), bleu_tokenizer="chinese")


def test_a_perfect_text_is_perfect_with_ethiopic_spaces_or_only_emoji():
    assert perfect_score("ሰላም፡ለዓለም፡እንዴት፡ነህ፡ዛሬ") == pytest.approx(100)
    assert text_metrics(["😀👍", "😀"], [["😀 👍"], ["👍"]])["rouge1"] == 0.5


def test_a_bare_loader_gets_the_texts_in_order_and_the_signature_of_its_scores():
    rows = pairs(9)
    data = Seq2SeqDataModule(rows, test=rows)
    model = Copier.from_data(data, width=8)
    (found,) = make_trainer().test(model, data.test_dataloader(), verbose=False)
    bleu, details = sacrebleu.BLEU(), model.details["test"]
    expected = bleu.corpus_score([row["source"] for row in rows], [[row["target"] for row in rows]])
    assert (found["test/bleu"], details["signatures"]["bleu"]) == (
        pytest.approx(expected.score),
        str(bleu.get_signature()),
    )
    assert [each["prediction"] for each in details["texts"]] == [row["source"] for row in rows]
