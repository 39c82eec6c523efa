"""Finds where a tokenizer cannot spell the corpus. The model never sees what such a token stood for."""

import warnings
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from lightning_text_buckets.common.spans import spans
from lightning_text_buckets.core.task import Task
from lightning_text_buckets.corpus import Block, CorpusError
from lightning_text_buckets.prepare.samples import as_text
from lightning_text_buckets.prepare.vocabularies import FieldTokenizers
from lightning_text_buckets.store.ragged import Array
from lightning_text_buckets.store.table import Selection
from lightning_text_buckets.tokens import Tokenizer
from lightning_text_buckets.tokens.vocabulary import Vocabulary

_NOTABLE_SHARE = 0.01
_REFUSED_SHARE = 0.5
_SAMPLE_ROWS = 5_000
_MOST_EXAMPLES = 8
_WORDS_TRIED = 500


def unknown_id(tokenizer: Tokenizer) -> int | None:
    """None where no text is unknown. GPT-2 has one token for that and for the end, and knows every byte."""
    return None if tokenizer.unk_id == tokenizer.eos_id else tokenizer.unk_id


def check_unknown_tokens(
    title: str, selection: Selection, blocks: Iterable[Block], task: Task, tokenizers: FieldTokenizers
) -> None:
    """Refuse a training split that is mostly unknown tokens, and warn of a notable share in any split.

    ``blocks`` has the table's rows, or its first ones. It is read only for the examples in a message.
    """
    sample, notable = selection.rows[:: len(selection.rows) // _SAMPLE_ROWS + 1], {}
    refused_share = _REFUSED_SHARE if title == "train" and not tokenizers.resumed else 1
    for name, column in selection.table.fields.items():
        if (unknown := unknown_id(tokenizers[name])) is not None:
            lengths = column.lengths[sample]
            ids = column.ids[spans(column.starts[sample], lengths)]
            share = _unknown_share(ids, tokenizers[name])
            # A vocabulary of ours leaves out rare words on purpose.
            if share > (refused_share if isinstance(tokenizers[name], Vocabulary) else _NOTABLE_SHARE):
                notable[name] = share, np.unique(selection.table.input_rows(np.repeat(sample, lengths)[ids == unknown]))
    first, examples = 0, dict.fromkeys(notable, "")
    for block in blocks if notable else ():
        for name, (_, rows) in notable.items():
            if not examples[name] and (here := rows[(rows >= first) & (rows < first + len(block))] - first).size:
                words = _unknown_words(list(map(as_text, task.texts(block[here], name))), tokenizers[name])
                examples[name] = f", as at {block.locate(int(here[0]))}" + (f" and for {words}" if words else "")
        first += len(block)
        if all(examples.values()):
            break
    for name, (share, _) in notable.items():
        remedy = "Add the missing tokens to it, or choose a tokenizer= that knows this kind of text."
        if isinstance(tokenizers[name], Vocabulary):
            remedy = "Count a vocabulary from this kind of text, with a lower min_count or a higher max_size if set."
        message = f"{title}: {share:.1%} of the tokens of the {name} are unknown to the tokenizer{examples[name]}."
        if share > refused_share:
            raise CorpusError(f"{message} A model would learn next to nothing. {remedy}")
        warnings.warn(f"{message} {remedy}", stacklevel=2)


def _unknown_share(ids: Array, tokenizer: Tokenizer) -> float:
    """The share among the tokens that stand for text. T5 makes a space, one unknown token and an end of any Thai."""
    unknown = np.count_nonzero(ids == tokenizer.unk_id)
    if unknown <= _NOTABLE_SHARE * len(ids):
        return 0.0
    distinct, counts = np.unique(ids, return_counts=True)
    known = counts[[bool(tokenizer.decode([id_]).strip()) for id_ in distinct.tolist()]].sum()
    return float(unknown / (unknown + known))


def _unknown_words(columns: list[pa.Array], tokenizer: Tokenizer) -> str:
    texts = (text for column in columns if pa.types.is_string(column.type) for text in column.to_pylist())
    words = list(dict.fromkeys(word for text in texts for word in text.split()))[:_WORDS_TRIED]
    unknown = [f"{word[:20]!r}" for word in words if tokenizer.unk_id in tokenizer.encode(word)]
    return ", ".join(unknown[:_MOST_EXAMPLES])
