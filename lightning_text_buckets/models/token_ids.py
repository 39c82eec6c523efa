"""Makes sure that the data's token ids mean to a pretrained model what they meant in its training."""

from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor

from lightning_text_buckets.loading.batch import IGNORED_LABEL
from lightning_text_buckets.tokens import FieldEncoder, Tokenizer
from lightning_text_buckets.tokens.functions import ExternalIds
from lightning_text_buckets.tokens.vocabulary import Vocabulary

_SAMPLE_SIZE = 200
_MOST_MISSING = 0.1  # T5's SentencePiece file lacks its sentinels, and users rename BERT's unused tokens
_START_FROM_LAST_LABEL = ("mbart", "plbart")
_SHIFT_IN_FORWARD = ("m2m_100", "nllb-moe", "blenderbot", "blenderbot-small")
_MULTILINGUAL = (*_START_FROM_LAST_LABEL, "m2m_100", "nllb-moe")


def load_tokenizer(name: str, **options: Any) -> Any:
    """The tokenizer that comes with a model, or None."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError, TypeError, ImportError):  # each class fails in its own way without its files
        return None
    # Other classes make up a tokenizer of special tokens, and at most a space.
    return tokenizer if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) > 1 else None


def own_vocabulary(name: str, **options: Any) -> dict[str, int]:
    """The id of each token of the tokenizer that comes with a model. It is empty where none does."""
    return {} if (tokenizer := load_tokenizer(name, **options)) is None else tokenizer.get_vocab()


def sample(vocabulary: Mapping[str, int]) -> dict[str, int]:
    """Enough tokens for a checkpoint to know their tokenizer again."""
    tokens = sorted(vocabulary, key=vocabulary.__getitem__)
    return {token: vocabulary[token] for token in tokens[:: max(1, len(tokens) // _SAMPLE_SIZE)]}


def difference(tokenizer: Tokenizer, own: Mapping[str, int], embeddings: int) -> str | None:
    """What shows that a tokenizer is not the model's, if anything does. It may have further tokens."""
    if isinstance(tokenizer, ExternalIds):
        return None
    if isinstance(tokenizer, Vocabulary) and (own or tokenizer.vocab_size != embeddings):
        return "it is a vocabulary counted from the data"
    ids = {token: tokenizer._token_id(token) for token in own}
    if moved := [token for token, id_ in ids.items() if id_ not in (None, own[token])]:
        token = min(moved, key=own.__getitem__)
        return f"it gives {token!r} the id {ids[token]}, and the model's gives it {own[token]}"
    missing = [token for token, id_ in ids.items() if id_ is None]
    return f"it lacks tokens such as {missing[0]!r}" if len(missing) > _MOST_MISSING * len(own) else None


def add_embeddings(net: Any, tokenizer: Tokenizer, *, is_own: bool) -> bool:
    """Give the tokens that were added to a tokenizer their vectors, and tell whether there were any.

    ``is_own`` says that the other tokens were compared with the model's.
    """
    size = (tokenizer._size or 0) if isinstance(tokenizer, ExternalIds) else tokenizer.vocab_size
    if size > (embeddings := count_embeddings(net.config)):
        if not is_own or isinstance(tokenizer, ExternalIds):
            raise ValueError(
                f"The tokenizer has {size} ids and the model {embeddings}, and it cannot be checked that the rest are "
                "added tokens. Give the DataModule the model's own as tokenizer=. If it is that, make the model with "
                f"its constructor, and call model.net.resize_token_embeddings({size})."
            )
        if any(hasattr(each, "base_layer") for each in (net.get_input_embeddings(), net.get_output_embeddings())):
            raise ValueError("Embeddings that have adapters cannot take added tokens. Make the model with from_data.")
        net.resize_token_embeddings(size)
    return size > embeddings


def count_embeddings(config: Any) -> int:
    return getattr(config.get_text_config(), "vocab_size", ExternalIds.LIMIT)  # CANINE takes any id


def decoder_inputs(net: Any, labels: Tensor) -> dict[str, Tensor]:
    """The labels one place later, where it is known how the network begins them. Other networks need the labels."""
    kind = net.config.model_type
    start = net.generation_config.decoder_start_token_id if kind in _START_FROM_LAST_LABEL else None
    if kind in _SHIFT_IN_FORWARD:
        start = net.config.decoder_start_token_id
    elif start is None:  # mBART's last label is a word where a target was cut
        shift = getattr(net, "prepare_decoder_input_ids_from_labels", None)
        return {"decoder_input_ids": shift(labels)} if shift else {}
    previous = labels.roll(1, 1)
    previous[:, 0] = start
    return {"decoder_input_ids": previous.masked_fill(previous == IGNORED_LABEL, net.config.pad_token_id)}


def start_in_language(net: Any, target: FieldEncoder, decoder_start_id: int | None) -> None:
    """Make a multilingual model begin to generate as its labels begin: with the token of the target's language."""
    first, last = target.outer_ids
    if net.config.model_type in _MULTILINGUAL and first not in (None, target.tokenizer.bos_id):
        net.generation_config.forced_bos_token_id = first
    if net.config.model_type in _START_FROM_LAST_LABEL and last is not None:
        net.generation_config.decoder_start_token_id = last if decoder_start_id is None else decoder_start_id
