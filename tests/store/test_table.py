import numpy as np
import pyarrow as pa
from hypothesis import given, strategies as st

from lightning_text_buckets.corpus.block import Block, Places
from lightning_text_buckets.store.cache import Cache
from lightning_text_buckets.store.columns import Strings
from lightning_text_buckets.store.ragged import Ragged
from lightning_text_buckets.store.table import ExampleTable, build_in_memory, build_table
from lightning_text_buckets.tokens import FieldEncoder, TokenIds, resolve_tokenizer

ENCODER = FieldEncoder(resolve_tokenizer(TokenIds(300)), max_length=None)
ROW = st.tuples(st.lists(st.integers(0, 299), max_size=4), st.lists(st.text(max_size=3), max_size=3))


def encode(block):
    ids, strings = block.fields["both"]
    tokens = ENCODER.encode([ids])
    columns = {"a/b": Strings.from_arrow(strings), "lists": Ragged.from_arrow(ids)}
    return ExampleTable({"a/b": tokens}, tokens.lengths, columns, block.locate)


@given(st.lists(st.lists(ROW, min_size=1, max_size=4), min_size=1, max_size=4))
def test_a_table_has_the_same_rows_on_disk_and_in_memory(pieces):
    blocks = []
    for corpus, rows in enumerate(pieces):
        ids, strings = zip(*rows, strict=True)
        columns = [pa.array(ids, pa.list_(pa.int64())), pa.array(strings, pa.list_(pa.string()))]
        blocks.append(Block({"both": columns}, Places(f"file {corpus}", "line", range(len(rows))), corpus))
    in_memory = build_in_memory(blocks, encode)
    entry = Cache().entry(pieces, lambda writer: build_table(blocks, encode, writer), description="Testing")
    expected = [(corpus, line, *row) for corpus, rows in enumerate(pieces) for line, row in enumerate(rows)]
    for table in in_memory, ExampleTable.from_arrays(entry.arrays, in_memory.locate):
        assert len(table) == len(expected)
        tokens = table.fields["a/b"]
        for row, (corpus, line, ids, strings) in enumerate(expected):
            assert tokens.ids[tokens.starts[row] :][: tokens.lengths[row]].tolist() == ids
            assert table.columns["lists"].take(np.array([row])).values.tolist() == ids
            assert table.columns["a/b"].take(np.array([row])) == [strings]
            assert (table.columns["corpus"][row], table.targets[row]) == (corpus, len(ids))
            assert table.locate(row) == f"file {corpus}, line {line}"
