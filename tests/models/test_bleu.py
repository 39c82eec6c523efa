import pytest

from lightning_text_buckets import CharVocab, Seq2SeqDataModule, models
from tests.models.pretrained import save_tiny
from tests.ranks import make_trainer
from tests.toys import pairs

CHINESE, JAPANESE, THAI = "今天的天气非常好。", "今日はとても良い天気です。", "วันนี้อากาศดีมาก"
pytestmark = pytest.mark.filterwarnings("error:BLEU finds words")


class Copier(models.TransformerSeq2Seq):
    def generate(self, input_ids, attention_mask):
        return input_ids


def perfect_score(text, **options):
    rows = [{"source": text, "target": text}]
    data = Seq2SeqDataModule(rows, test=rows, tokenizer=CharVocab())
    return make_trainer().test(Copier.from_data(data, width=8, **options), data, verbose=False)[0]["test/bleu"]


@pytest.mark.parametrize(("text", "name"), [(CHINESE, "zh"), (JAPANESE, "char"), (THAI, "char")])
def test_a_script_without_spaces_needs_its_tokenizer(text, name):
    with pytest.warns(UserWarning, match="bleu_tokenizer="):
        assert perfect_score(text) == 0
    assert perfect_score(text, bleu_tokenizer=name) == pytest.approx(100)
    assert perfect_score(text, bleu_tokenizer="13a") == 0


@pytest.mark.parametrize(
    "text", ["今天 的 天气 非常 好 。", "오늘 날씨가 정말 아주 좋다", "The sign on the gate says 中华人民共和国."]
)
def test_words_between_spaces_need_none(text):
    assert perfect_score(text) == pytest.approx(100)


def test_a_pretrained_model_takes_it_too():
    folder = save_tiny("t5")
    rows = [{"source": "w1 w2 w3", "target": "w1w2w3"}]
    data = Seq2SeqDataModule(test=rows, tokenizer=folder)
    model = models.HuggingFaceModel.from_data(data, folder, bleu_tokenizer="char")
    model.predict_step = lambda batch, index: batch["input_ids"]
    assert make_trainer().test(model, data, verbose=False)[0]["test/bleu"] == pytest.approx(100)


def test_an_unknown_name_is_refused_at_once():
    with pytest.raises(ValueError, match=r"bleu_tokenizer must be one of.*'zh'"):
        models.TransformerSeq2Seq.from_data(Seq2SeqDataModule(pairs(3)), bleu_tokenizer="chinese")
