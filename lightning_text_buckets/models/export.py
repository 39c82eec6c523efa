"""Writes a fine-tuned model as transformers' own classes load it."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import transformers

from lightning_text_buckets.tokens import FieldEncoder
from lightning_text_buckets.tokens.huggingface import SPECIAL_ROLES, HuggingFace

_PROBLEM_TYPES = {
    "multiclass": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


class Encoding(NamedTuple):
    """How a DataModule makes a model's input: the user's ``tokenizer=``, its encoder, and any chat template."""

    given: Any
    encoder: FieldEncoder
    chat_template: str | None


def whole_weights(net: Any) -> dict[str, Any]:
    """On the CPU. Under ``fully_shard`` every rank must ask."""
    if any(hasattr(each, "ds_id") or hasattr(each, "_fsdp_flattened") for each in net.parameters()):
        raise NotImplementedError("A model cannot be exported while FSDPStrategy or DeepSpeed holds its weights")
    gathered = ((name, getattr(each, "full_tensor", each.detach)()) for name, each in net.state_dict().items())
    return {name: weights.cpu() for name, weights in gathered}


def save_network(net: Any, folder: Path, task: str, generation: Any) -> None:
    """``net`` is a copy, since its config is changed."""
    if task in _PROBLEM_TYPES:  # which tells a pipeline what to make of the logits
        net.config.problem_type = _PROBLEM_TYPES[task]
    if generation is not None:
        net.generation_config = generation
    net.save_pretrained(folder)


def save_tokenizer(encoding: Encoding | None, model_name: str, folder: Path, task: str, has_new_tokens: bool) -> None:
    if encoding is None and has_new_tokens:
        warnings.warn(
            f"{folder} gets no tokenizer, since only the DataModule has the tokens that were added. Save your "
            "tokenizer there, or first test or predict with the DataModule.",
            stacklevel=3,
        )
        return
    if (tokenizer := _tokenizer(encoding, model_name)) is None:
        warnings.warn(
            f"{folder} gets no tokenizer, since neither the data nor the model has a Hugging Face one.", stacklevel=3
        )
        return
    if encoding is not None:
        tokenizer.model_max_length = encoding.encoder._max_length or tokenizer.model_max_length
        # A side is saved only if it is among the arguments that the tokenizer was made with.
        tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = encoding.encoder._truncation_side
        tokenizer.chat_template = encoding.chat_template or tokenizer.chat_template
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(encoding.encoder.tokenizer.pad_id)
    tokenizer.save_pretrained(folder)
    if task == "token_classification" and hasattr(tokenizer, "add_prefix_space"):
        # A tagger was trained on words that each follow a space. The option takes effect only as a tokenizer is loaded.
        type(tokenizer).from_pretrained(folder, add_prefix_space=True).save_pretrained(folder)


def _tokenizer(encoding: Encoding | None, model_name: str) -> Any:
    """The user's own object, or one by name that has all the tokens trained on, or else one made from the data's."""
    given, ours = (model_name, None) if encoding is None else (encoding.given, encoding.encoder.tokenizer)
    if isinstance(given, transformers.PreTrainedTokenizerBase):
        return copy.deepcopy(given)
    for name in dict.fromkeys([os.fspath(given) if isinstance(given, str | os.PathLike) else model_name, model_name]):
        try:
            found = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError, TypeError, ImportError):  # each class fails in its own way without its files
            continue
        if not isinstance(ours, HuggingFace) or max(found.get_vocab().values()) + 1 == ours.vocab_size:
            return found
    return _from_definition(ours) if isinstance(ours, HuggingFace) else None


def _from_definition(ours: HuggingFace) -> Any:
    backend = tokenizers.Tokenizer.from_str(ours._definition)
    ids = {f"{role}_token": getattr(ours, f"{role}_id") for role in SPECIAL_ROLES}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", *["token_type_ids"] * ours._has_type_ids, "attention_mask"],
        **{name: backend.id_to_token(id_) for name, id_ in ids.items() if id_ is not None},
    )
