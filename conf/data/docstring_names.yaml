# Offline: from a docstring of Python's standard library to the words of its function's name.
defaults:
  - seq2seq
  - _self_

train:
  _target_: lightning_text_buckets.cli.docstrings.docstrings
  held_out: false
val:
  _target_: lightning_text_buckets.cli.docstrings.docstrings
  held_out: true
source: text
target: name
max_length: 64
