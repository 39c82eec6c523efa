# For a decoder: rows that begin alike lie in one sequence, which holds their common beginning once.
defaults:
  - packed
  - _self_

share_prefixes: true
