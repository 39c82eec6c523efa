"""Warns where a pretrained tokenizer cannot spell the corpus. The model never sees what such a token stood for."""

import warnings
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from lightning_text_buckets.corpus import Block
from lightning_text_buckets.store.ragged import spans
from lightning_text_buckets.store.table import Selection
from lightning_text_buckets.tasks.base import Task
from lightning_text_buckets.tokens import Tokenizer, whole
from lightning_text_buckets.tokens.vocabulary import Vocabulary

_NOTABLE_SHARE = 0.01
_SAMPLE_ROWS = 5_000
_MOST_EXAMPLES = 8
_WORDS_TRIED = 500


def unknown_id(tokenizer: Tokenizer) -> int | None:
    """None where no text is unknown. GPT-2 has one token for that and for the end, and knows every byte."""
    return None if tokenizer.unk_id == tokenizer.eos_id else tokenizer.unk_id


def warn_of_unknown_tokens(
    title: str, selection: Selection, blocks: Iterable[Block], task: Task, tokenizers: Mapping[str, Tokenizer]
) -> None:
    """``blocks`` has the table's rows, or its first ones. It is read only for the examples in a warning."""
    sample, notable = selection.rows[:: len(selection.rows) // _SAMPLE_ROWS + 1], {}
    for name, column in selection.table.fields.items():
        # A vocabulary of ours leaves out rare words on purpose.
        if (unknown := unknown_id(tokenizers[name])) is not None and not isinstance(tokenizers[name], Vocabulary):
            lengths = column.lengths[sample]
            is_unknown = column.ids[spans(column.starts[sample], lengths)] == unknown
            if is_unknown.sum() > _NOTABLE_SHARE * len(is_unknown):
                notable[name] = (
                    is_unknown.mean(),
                    np.unique(selection.table.input_rows(np.repeat(sample, lengths)[is_unknown])),
                )
    first, examples = 0, dict.fromkeys(notable, "")
    for block in blocks if notable else ():
        for name, (_, rows) in notable.items():
            if not examples[name] and (here := rows[(rows >= first) & (rows < first + len(block))] - first).size:
                words = _unknown_words(list(map(whole, task.texts(block[here], name))), tokenizers[name])
                examples[name] = f", as at {block.locate(int(here[0]))}" + (f" and for {words}" if words else "")
        first += len(block)
        if all(examples.values()):
            break
    for name, (share, _) in notable.items():
        warnings.warn(
            f"{title}: {share:.1%} of the tokens of the {name} are unknown to the tokenizer{examples[name]}. "
            "Add the missing tokens to it, or choose a tokenizer= that knows this kind of text.",
            stacklevel=2,
        )


def _unknown_words(columns: list[pa.Array], tokenizer: Tokenizer) -> str:
    texts = (text for column in columns if pa.types.is_string(column.type) for text in column.to_pylist())
    words = list(dict.fromkeys(word for text in texts for word in text.split()))[:_WORDS_TRIED]
    unknown = [f"{word[:20]!r}" for word in words if tokenizer.unk_id in tokenizer.encode(word)]
    return ", ".join(unknown[:_MOST_EXAMPLES])
