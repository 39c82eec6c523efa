# Offline: a decoder goes on from a docstring of Python's standard library with the words of its function's name.
defaults:
  - causal_lm
  - _self_

train:
  _target_: lightning_text_buckets.cli.docstrings.docstrings
  held_out: false
val:
  _target_: lightning_text_buckets.cli.docstrings.docstrings
  held_out: true
prompt:
  template: "{text} →"
completion: name
max_length: 64
