# Offline: from a docstring of Python's standard library to its package.
defaults:
  - classification
  - _self_

train:
  _target_: lightning_text_buckets.cli.docstrings.docstrings
val_fraction: 0.1
max_length: 256
