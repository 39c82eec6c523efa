"""Writes a fine-tuned model as transformers' own classes load it."""

import copy
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import transformers
from transformers.utils.hub import cached_file

from lightning_text_buckets.common.atomic import atomic_write
from lightning_text_buckets.core.objective import Objective, known_objectives
from lightning_text_buckets.models.token_ids import load_tokenizer
from lightning_text_buckets.tokens import FieldEncoder
from lightning_text_buckets.tokens.huggingface import SPECIAL_ROLES, HuggingFace
from lightning_text_buckets.tokens.pretrained import from_transformers

DESCRIPTION = "ltb.json"  # how the model was trained
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PEFT_TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}

_CONFIGS = ("config.json", ADAPTER_CONFIG)
_EXPORTED_FILE = re.compile(
    r"(|generation_|tokenizer_|adapter_)config\.json|(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt|chat_template\.jinja"
    r"|(spiece|tokenizer|sentencepiece\.bpe)\.model|ltb\.json"
)


class Encoding(NamedTuple):
    """How a DataModule makes a model's input: the user's ``tokenizer=``, and its encoder."""

    given: Any
    encoder: FieldEncoder


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files then replace any export in ``folder``. Half an export never loads."""
    held = list(folder.iterdir()) if folder.exists() else []
    further = {name for kind in known_objectives().values() for name in kind.own_files}
    exported = [file for file in held if _EXPORTED_FILE.fullmatch(file.name) or file.name in further]
    if held == exported and folder.resolve() != Path.cwd() and not folder.is_mount():
        with atomic_write(folder) as new:
            new.mkdir()
            yield new
        return
    # The folder stays, with the user's other files. No model loads without a config, so that goes first and comes last.
    with tempfile.TemporaryDirectory(".partial", ".ltb-", folder) as scratch:
        yield Path(scratch)
        for file in sorted(exported, key=lambda file: file.name not in _CONFIGS):
            (shutil.rmtree if file.is_dir() and not file.is_symlink() else os.unlink)(file)
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name in _CONFIGS):
            file.replace(folder / file.name)


def whole_weights(net: Any) -> dict[str, Any]:
    """On the CPU. Under ``fully_shard`` every rank must ask."""
    if any(hasattr(each, "ds_id") or hasattr(each, "_fsdp_flattened") for each in net.parameters()):
        raise NotImplementedError("A model cannot be exported while FSDPStrategy or DeepSpeed holds its weights")
    weights = net.state_dict(keep_vars=True)
    distinct = dict.fromkeys(weights.values())  # so that tied weights stay one
    gathered = {each: getattr(each, "full_tensor", each.detach)().detach().cpu() for each in distinct}
    return {name: gathered[each] for name, each in weights.items()}


def field_with_most_room(encoders: Mapping[str, FieldEncoder]) -> str:
    """An exported tokenizer has one limit for all the texts that the network takes, and must cut none of them."""
    inputs = [name for name, encoder in encoders.items() if not encoder._target] or list(encoders)
    return max(inputs, key=lambda name: encoders[name]._max_length or math.inf)


def tokenizer_options(encoder: FieldEncoder, chat_template: str | None) -> dict[str, Any]:
    """How the DataModule uses its tokenizer, in plain values."""
    return {
        "max_length": encoder._max_length and int(encoder._max_length),
        "truncation_side": encoder._truncation_side,
        "chat_template": chat_template,
        "pad_id": encoder.tokenizer.pad_id,
    }


def set_options(tokenizer: Any, options: dict[str, Any], *, keeps_limit: bool) -> None:
    """Give a tokenizer of transformers the ``tokenizer_options`` of training. ``keeps_limit`` spares a higher one."""
    limit = options["max_length"] or tokenizer.model_max_length
    tokenizer.model_max_length = max(limit, tokenizer.model_max_length) if keeps_limit else limit
    # A side is saved only if it is among the arguments that the tokenizer was made with.
    tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = options["truncation_side"]
    tokenizer.chat_template = options["chat_template"] or tokenizer.chat_template
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(options["pad_id"])


def description_of(name: str | os.PathLike[str], **access: Any) -> dict[str, Any]:
    """What an export says of its training. Any other model says nothing."""
    return read_json(name, DESCRIPTION, lists=False, **access) or {}


def adapter_config_of(name: str | os.PathLike[str], **access: Any) -> dict[str, Any]:
    """peft's description of the adapters in a folder or on the Hub. It is empty for a whole model."""
    return read_json(name, ADAPTER_CONFIG, lists=False, **access) or {}


def read_json(name: str | os.PathLike[str], file_name: str, *, lists: bool = True, **access: Any) -> Any:
    """An object or a list from one of a model's files, or None if it has no such file."""
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    if (file := cached_file(name, file_name, **quiet, **access)) is None:
        return None
    try:
        content = json.loads(Path(file).read_bytes())
        return content if lists and isinstance(content, list) else {**content}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{file} is damaged: {error}") from error


def objective_of(name: str | os.PathLike[str]) -> Objective:
    """What a model on the Hub or in a folder was trained for. It loads no weights."""
    if described := description_of(name).get("objective"):
        return Objective.of(described)
    for kind in known_objectives().values():
        if kind.fits_files(partial(read_json, name)):
            return kind()
    if adapters := adapter_config_of(name):
        auto_class = PEFT_TASKS.get(adapters.get("task_type", ""))
        found = next((kind for kind in known_objectives().values() if kind.auto_class == auto_class), None)
        if found is None or found.logits_per == "row":  # one head serves classes and scores alike
            raise ValueError(f"The adapters in {name} do not tell their task. Choose the data, and give it task=.")
        return found()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    for kind in known_objectives().values():
        own_class = getattr(transformers, kind.auto_class)._model_mapping.get(type(config), None)
        if getattr(own_class, "__name__", None) in (config.architectures or ()) and kind.fits_config(config):
            return kind()
    raise ValueError(
        f"{name} is a {' or '.join(config.architectures or ['model of no stated class'])}, which has no head that was "
        "trained for any of the tasks. Fine-tune it first."
    )


def find_tokenizer(encoding: Encoding | None, model_name: str) -> Any:
    """The user's own object, or one by name that has all the tokens trained on, or else one made from the data's."""
    given, ours = (model_name, None) if encoding is None else (encoding.given, encoding.encoder.tokenizer)
    if isinstance(given, transformers.PreTrainedTokenizerBase):
        return copy.deepcopy(given)
    template = None
    for name in dict.fromkeys([os.fspath(given) if isinstance(given, str | os.PathLike) else model_name, model_name]):
        if (found := load_tokenizer(name)) is None:
            continue
        if not isinstance(ours, HuggingFace) or (
            max(found.get_vocab().values()) + 1 == ours.vocab_size and ours.encodes_like(from_transformers(found))
        ):
            return found
        template = template or found.chat_template
    return _from_definition(ours, template) if isinstance(ours, HuggingFace) else None


def _from_definition(ours: HuggingFace, chat_template: Any) -> Any:
    backend = tokenizers.Tokenizer.from_str(ours._definition)
    ids = {f"{role}_token": getattr(ours, f"{role}_id") for role in SPECIAL_ROLES}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=chat_template,
        model_input_names=["input_ids", *["token_type_ids"] * ours._has_type_ids, "attention_mask"],
        **{name: backend.id_to_token(id_) for name, id_ in ids.items() if id_ is not None},
    )
