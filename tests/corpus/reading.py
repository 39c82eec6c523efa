"""Short ways to write a file and to read a corpus back as plain rows."""

from pathlib import Path

import pytest

from lightning_text_buckets.corpus import CorpusError, Wanted, open_corpus


def labelled(text="text", label="label", required=True):
    columns = text if isinstance(text, tuple) else (text,)
    return {"text": Wanted(columns), "label": Wanted((label,), "label", required)}


LABELLED = labelled()
TEXT_ONLY = labelled(required=False)
PAIRS = {
    "source": Wanted(("source",), position=0),
    "target": Wanted(("target",), position=1),
    "references": Wanted(("references",), required=False),
}


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def corpus(split, wanted=LABELLED, **options):
    return open_corpus(split, wanted, download_dir=Path("downloads"), **options)


def rows_of(blocks):
    rows = []
    for block in blocks:
        arrays = [array for group in block.fields.values() for array in group]
        for array in arrays:
            array.validate(full=True)
            assert len(array) == len(block) > 0
            assert array.null_count == 0
            assert str(array.type) in ("string", "list<item: string>", "list<item: int64>")
        rows += zip(*(array.to_pylist() for array in arrays), strict=True)
    return rows


def read(split, wanted=LABELLED, **options):
    return rows_of(corpus(split, wanted, **options).blocks())


def places(split, wanted=LABELLED):
    return [block.locate(row) for block in corpus(split, wanted).blocks() for row in range(len(block))]


def refusal(split, wanted=LABELLED, **options):
    with pytest.raises(CorpusError) as raised:
        read(split, wanted, **options)
    return str(raised.value)
