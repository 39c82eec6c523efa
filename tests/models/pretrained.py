"""Tiny random Hugging Face models, saved as the Hub would serve them."""

import pytest
import tokenizers

VOCABULARY = ["<pad>", "</s>", "<unk>", "<s>", *(f"w{word}" for word in range(40))]
SIZES = {
    "bert": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8},
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 3, "eos_token_id": 1},
    "t5": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
}


def save_tiny(family):
    transformers = pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(VOCABULARY)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    specials = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    folder = f"./tiny-{family}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **specials).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(family, vocab_size=len(VOCABULARY), **SIZES[family])
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModel
    auto.from_config(config).save_pretrained(folder)
    return folder
