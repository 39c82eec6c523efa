# Checks before training that the largest batches fit in memory.
budget_finder:
  _target_: lightning_text_buckets.BudgetFinder
  search: false
  limit: 65536
  headroom: 0.1
