"""Tiny random Hugging Face models, saved as the Hub would serve them."""

import pytest
import tokenizers
import torch

VOCABULARY = ["<pad>", "</s>", "<unk>", "<s>", *(f"w{word}" for word in range(40))]
ENCODER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
GROUPED = ENCODER | {"num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 3, "eos_token_id": 1}
BOTH_SIDES = {"d_model": 8, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3, "decoder_start_token_id": 1} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 8}.items()
}
SIZES = {
    "bert": ENCODER,
    "roberta": ENCODER | {"pad_token_id": 0},
    "camembert": ENCODER | {"pad_token_id": 0},
    "xlm-roberta": ENCODER | {"pad_token_id": 0},
    "electra": ENCODER,
    "mpnet": ENCODER,
    "fnet": {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8, "pad_token_id": 0},
    "convbert": ENCODER | {"embedding_size": 8, "pad_token_id": 0},
    "llama": ENCODER,
    "mistral": ENCODER | {"num_key_value_heads": 2, "sliding_window": 4},
    "gemma2": GROUPED | {"head_dim": 4, "final_logit_softcapping": 3.0, "attn_logit_softcapping": None},
    "granite": GROUPED | {"logits_scaling": 3.0},
    "cohere": GROUPED | {"logit_scale": 0.3},
    "mixtral": ENCODER | {"num_key_value_heads": 2, "num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "qwen2_moe": ENCODER
    | {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    | {"shared_expert_intermediate_size": 8},
    "gemma3": {
        "text_config": ENCODER | {"vocab_size": len(VOCABULARY), "num_key_value_heads": 2, "head_dim": 4},
        "vision_config": ENCODER | {"image_size": 4, "patch_size": 2},
        "mm_tokens_per_image": 4,
    },
    "modernbert": ENCODER | {"num_hidden_layers": 2, "local_attention": 8, "pad_token_id": 0},
    "rwkv": {"hidden_size": 8, "num_hidden_layers": 2},
    "distilbert": {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8},
    "xlnet": {"d_model": 8, "n_layer": 1, "n_head": 2, "d_inner": 8, "pad_token_id": 0},
    "bart": BOTH_SIDES,
    "mbart": BOTH_SIDES,
    "m2m_100": BOTH_SIDES,
    "mamba": {"hidden_size": 8, "num_hidden_layers": 1, "state_size": 2},
    "opt": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "ffn_dim": 8, "pad_token_id": 0},
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 3, "eos_token_id": 1},
    "t5": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
}


def tiny_tokenizer(vocabulary=VOCABULARY, **options):
    transformers = pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(vocabulary)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    specials = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **specials | options)


def save_tiny(family, *, head=None, tokenizer=None, causal=False, **options):
    """`head` names the classes of a trained classifier. With `tokenizer=False` the model comes without one."""
    transformers = pytest.importorskip("transformers")
    folder = f"./tiny-{family}"
    if tokenizer is not False:
        (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    auto = transformers.AutoModel
    if head:
        auto, options = transformers.AutoModelForSequenceClassification, options | {"id2label": dict(enumerate(head))}
    elif causal:
        auto = transformers.AutoModelForCausalLM
    elif "decoder_start_token_id" in SIZES[family]:
        auto = transformers.AutoModelForSeq2SeqLM
    config = transformers.AutoConfig.for_model(family, **{"vocab_size": len(VOCABULARY)} | SIZES[family] | options)
    torch.manual_seed(0)
    net = auto.from_config(config)
    for weights in net.parameters():  # larger than a new model's, so that every token and position tells
        if weights.requires_grad and weights.ndim > 1:
            weights.data.normal_(std=0.5)
    net.save_pretrained(folder)
    return folder
