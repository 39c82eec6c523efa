"""Generation by transformers, with the user's options and none of the model's own."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from lightning_text_buckets.models.sharding import call_as_forward

# What a model's own config says of its tokens holds for any search. Its taste in lengths and repeats does not.
_KEPT = ("_token_id", "bad_words_ids", "suppress_tokens")
_REFUSED = ("num_return_sequences", "return_dict_in_generate", "max_length")
_SAMPLING = re.compile(r"temperature|top_\w|min_p|typical_p|\w+_cutoff")
_OWN_ARGUMENTS = ("num_beams", "length_penalty")


def check_options(options: Mapping[str, Any] | None) -> None:
    if not isinstance(options, Mapping | None):
        raise ValueError(f"generation must be a mapping, such as {{'no_repeat_ngram_size': 3}}, got {options!r}")
    for name in options or ():
        if name in _REFUSED:
            raise ValueError(f"generation may not set {name}: each row gets one text, of at most max_new_tokens")
        if name not in vars(transformers.GenerationConfig()):
            raise ValueError(f"generation has {name!r}, which is no option of transformers' GenerationConfig")


def all_end_ids(*given: int | list[int] | None) -> list[int]:
    return list(dict.fromkeys(id_ for ids in given for id_ in ([ids] if isinstance(ids, int) else ids or ())))


def settings(net: Any, hparams: Any, max_new_tokens: int, end_ids: list[int] | None) -> Any:
    options = {name: value for name, value in net.generation_config.to_diff_dict().items() if name.endswith(_KEPT)}
    options |= {name: hparams[name] for name in _OWN_ARGUMENTS} | {"do_sample": False, "max_new_tokens": max_new_tokens}
    if hparams.pad_id is not None:
        options["pad_token_id"] = hparams.pad_id
    if end_ids:
        options["eos_token_id"] = end_ids
    options |= hparams.generation or {}
    if options["num_beams"] == 1:
        del options["length_penalty"]
    return transformers.GenerationConfig(**options)


def for_export(own: Any, ours: Any, hparams: Any) -> Any:
    """Our settings, with the model's own sampling, end tokens and longer limit, unless the user chose otherwise."""
    theirs, options, chosen = own.to_diff_dict(), ours.to_diff_dict(), hparams.generation or {}
    if theirs.get("do_sample") and ours.num_beams == 1 and chosen.get("do_sample", True):
        kept = ["do_sample", "repetition_penalty", *filter(_SAMPLING.fullmatch, theirs)]
        options |= {name: theirs.get(name) for name in kept if name not in chosen}
    if not options.get("do_sample"):  # transformers refuses to save options that would have no effect
        options = {name: value for name, value in options.items() if not _SAMPLING.fullmatch(name)}
    if own.eos_token_id not in (None, ours.eos_token_id) and "eos_token_id" not in chosen:
        options["eos_token_id"] = all_end_ids(own.eos_token_id, ours.eos_token_id)
    limit = next((name for name in ("max_new_tokens", "max_length") if theirs.get(name)), None)
    is_chosen = hparams.max_new_tokens is not None or "max_new_tokens" in chosen
    if limit and theirs[limit] > ours.max_new_tokens and not is_chosen:
        options |= {"max_new_tokens": None, limit: theirs[limit]}
    return transformers.GenerationConfig(**options | {"stop_strings": ours.stop_strings or own.stop_strings})


def generate(net: Any, inputs: Mapping[str, Tensor], config: Any, *, sharded: bool) -> Tensor:
    own, net.generation_config = net.generation_config, config  # or its own would fill in all that this leaves unset
    try:
        return call_as_forward(net, "generate", **inputs, generation_config=config, synced_gpus=sharded)
    finally:
        net.generation_config = own


def room_after(prompt_lengths: Tensor, most: int, positions: int | None) -> Tensor:
    """How many tokens a decoder may write after each prompt."""
    if positions is None:
        return torch.full_like(prompt_lengths, most)
    return (positions + 1 - prompt_lengths).clamp(max=most)


def complete(net: Any, prompts: Mapping[str, Tensor], config: Any, positions: int | None, *, sharded: bool) -> Tensor:
    """What a decoder writes after prompts that are padded on the left. Each stops where its ``positions`` run out."""
    lengths, most = prompts["attention_mask"].sum(1), config.max_new_tokens
    rooms = room_after(lengths, most, positions)
    groups = rooms.unique().tolist()
    if len(groups) > 1 and sharded:
        raise ValueError(
            f"A prompt of {int(lengths.max())} tokens and max_new_tokens={most} exceed the model's {positions} "
            "positions, which the ranks of a sharded model cannot make up for. Lower max_new_tokens or max_length."
        )
    output = lengths.new_full((len(lengths), max(groups)), config.pad_token_id)
    for room in groups:
        rows, config.max_new_tokens = rooms == room, room
        width = int(lengths[rows].max())
        written = generate(net, {key: each[rows, -width:] for key, each in prompts.items()}, config, sharded=sharded)
        output[rows] = F.pad(written[:, width:], (0, width + max(groups) - written.shape[1]), value=config.pad_token_id)
    return output
