"""The names that Hugging Face's `datasets` keeps for a column of class numbers, as a `ClassLabel`."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from lightning_text_buckets.corpus.columns import KeyPath
from lightning_text_buckets.corpus.spec import WantedColumns


def features_of(schema: pa.Schema) -> Any:
    """What `datasets` says of each column, in a table or a file that it wrote."""
    stored = (schema.metadata or {}).get(b"huggingface")
    return json.loads(stored).get("info", {}).get("features") if stored else None


def class_names(features: Any, paths: Mapping[str, list[KeyPath]], wanted: WantedColumns) -> tuple[str, ...] | None:
    """The name of each number in the label column, if the features give them."""
    columns = [path for field, group in paths.items() if wanted[field].kind == "label" for path in group]
    if len(columns) != 1:
        return None
    for key in columns[0]:
        features = features.get(key) if isinstance(features, dict) else None
    if isinstance(features, list) and features:  # the two ways to write a list of labels
        features = features[0]
    elif isinstance(features, dict):
        features = features.get("feature", features)
    if not (isinstance(features, dict) and features.get("_type") == "ClassLabel" and features.get("names")):
        return None
    return tuple(str(name).strip() for name in features["names"])
