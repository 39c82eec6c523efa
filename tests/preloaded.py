"""What the server of tests/ranks.py imports, so that no rank has to."""

import gc
from importlib import import_module

import lightning_text_buckets

for name in lightning_text_buckets.__all__:
    getattr(lightning_text_buckets, name)
for name in (
    "hypothesis.strategies",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "pandas",  # pyarrow imports it at its first array
    "pyarrow.pandas_compat",
    "pytest",
    *(f"lightning_text_buckets.cli.commands.{command}" for command in ("train", "test", "predict")),
    "lightning_text_buckets.models",
):
    import_module(name)
gc.freeze()  # or a rank would copy all of its memory in its first collection
gc.set_threshold(20_000)
