"""What ``tokenizer=huggingface`` builds."""

from typing import Any


def pretrained(name: str | None, src_lang: str | None = None, tgt_lang: str | None = None) -> Any:
    """The name, which a DataModule takes as it is or, given languages, the tokenizer that marks texts with them."""
    if not isinstance(name, str):
        raise ValueError(f"tokenizer.name must be a Hub name or a path, such as google-t5/t5-small, got {name!r}")
    if src_lang is None and tgt_lang is None:
        return name
    if src_lang is None:
        raise ValueError(f"tokenizer.tgt_lang={tgt_lang} needs tokenizer.src_lang too")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, src_lang=src_lang, tgt_lang=tgt_lang, trust_remote_code=False)
    except KeyError as error:
        raise ValueError(f"tokenizer.src_lang={src_lang} is no language of {name}") from error
    if not hasattr(tokenizer, "set_src_lang_special_tokens"):
        raise ValueError(f"{name} marks no languages, so leave out tokenizer.src_lang and tokenizer.tgt_lang")
    return tokenizer
