"""Writes a fine-tuned model as transformers' own classes load it."""

import copy
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import transformers

from lightning_text_buckets.common.atomic import atomic_write
from lightning_text_buckets.models.token_ids import load_tokenizer
from lightning_text_buckets.tokens import FieldEncoder
from lightning_text_buckets.tokens.huggingface import SPECIAL_ROLES, HuggingFace

_PROBLEM_TYPES = {
    "multiclass": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
_CONFIG = "config.json"
_EXPORTED_FILE = re.compile(
    r"(|generation_|tokenizer_)config\.json|(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt|chat_template\.jinja"
    r"|(spiece|tokenizer|sentencepiece\.bpe)\.model"
)


class Encoding(NamedTuple):
    """How a DataModule makes a model's input: the user's ``tokenizer=``, and its encoder."""

    given: Any
    encoder: FieldEncoder


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files then replace any export in ``folder``. Half an export never loads."""
    held = list(folder.iterdir()) if folder.exists() else []
    exported = [file for file in held if _EXPORTED_FILE.fullmatch(file.name)]
    if held == exported and folder.resolve() != Path.cwd() and not folder.is_mount():
        with atomic_write(folder) as new:
            new.mkdir()
            yield new
        return
    # The folder stays, with the user's other files. No model loads without a config, so that goes first and comes last.
    with tempfile.TemporaryDirectory(".partial", ".ltb-", folder) as scratch:
        yield Path(scratch)
        for file in sorted(exported, key=lambda file: file.name != _CONFIG):
            file.unlink()
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == _CONFIG):
            file.replace(folder / file.name)


def whole_weights(net: Any) -> dict[str, Any]:
    """On the CPU. Under ``fully_shard`` every rank must ask."""
    if any(hasattr(each, "ds_id") or hasattr(each, "_fsdp_flattened") for each in net.parameters()):
        raise NotImplementedError("A model cannot be exported while FSDPStrategy or DeepSpeed holds its weights")
    gathered = ((name, getattr(each, "full_tensor", each.detach)()) for name, each in net.state_dict().items())
    return {name: weights.cpu() for name, weights in gathered}


def save_network(net: Any, folder: Path, task: str, generation: Any) -> None:
    """``net`` is a copy, since its config is changed."""
    if task == "multiclass" and net.config.num_labels == 1:
        task = "multilabel"  # one logit is read through a sigmoid, and trained with binary cross-entropy
    if task in _PROBLEM_TYPES:  # which tells a pipeline what to make of the logits
        net.config.problem_type = _PROBLEM_TYPES[task]
    if generation is not None:
        net.generation_config = generation
    net.save_pretrained(folder)


def tokenizer_options(encoder: FieldEncoder, chat_template: str | None) -> dict[str, Any]:
    """How the DataModule uses its tokenizer, in plain values."""
    return {
        "max_length": encoder._max_length and int(encoder._max_length),
        "truncation_side": encoder._truncation_side,
        "chat_template": chat_template,
        "pad_id": encoder.tokenizer.pad_id,
    }


def save_tokenizer(tokenizer: Any, options: dict[str, Any] | None, folder: Path, task: str) -> None:
    """``tokenizer`` is a copy, since it is given the ``options`` of training."""
    if options is not None:
        tokenizer.model_max_length = options["max_length"] or tokenizer.model_max_length
        # A side is saved only if it is among the arguments that the tokenizer was made with.
        tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = options["truncation_side"]
        tokenizer.chat_template = options["chat_template"] or tokenizer.chat_template
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(options["pad_id"])
    tokenizer.save_pretrained(folder)
    if task == "token_classification" and hasattr(tokenizer, "add_prefix_space"):
        # A tagger was trained on words that each follow a space. The option takes effect only as a tokenizer is loaded.
        type(tokenizer).from_pretrained(folder, add_prefix_space=True, trust_remote_code=False).save_pretrained(folder)


def find_tokenizer(encoding: Encoding | None, model_name: str) -> Any:
    """The user's own object, or one by name that has all the tokens trained on, or else one made from the data's."""
    given, ours = (model_name, None) if encoding is None else (encoding.given, encoding.encoder.tokenizer)
    if isinstance(given, transformers.PreTrainedTokenizerBase):
        return copy.deepcopy(given)
    for name in dict.fromkeys([os.fspath(given) if isinstance(given, str | os.PathLike) else model_name, model_name]):
        if (found := load_tokenizer(name)) is None:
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
