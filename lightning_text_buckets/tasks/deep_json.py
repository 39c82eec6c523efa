"""The limit on how deeply the JSON in a cell may nest."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_text_buckets.corpus import CorpusError

DEEPEST_JSON = 100

_ALL_BUT_BRACKETS = r'(?s)"(?:[^"\\]|\\.)*"?|[^][{}"]+'


def refuse_deep_json(cells: pa.Array, what: str, locate: Callable[[int], str]) -> None:
    """Count brackets, since a parser would run out of stack, at a depth that depends on its caller."""
    opened = pc.add(pc.count_substring(cells, "["), pc.count_substring(cells, "{")).to_numpy()
    for row in np.flatnonzero(opened > DEEPEST_JSON).tolist():
        brackets = pc.replace_substring_regex(cells[row].cast(pa.binary()), _ALL_BUT_BRACKETS, "").as_py()
        steps = np.where(np.isin(np.frombuffer(brackets, np.uint8), list(b"[{")), 1, -1)
        if steps.cumsum().max(initial=0) > DEEPEST_JSON:
            raise CorpusError(
                f"{locate(row)}: the JSON of {what} is nested more than {DEEPEST_JSON} levels deep. Flatten it, or "
                "remove the row"
            )
