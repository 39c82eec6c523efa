# Rows that are alike in all fields, as many as the budget allows.
_target_: lightning_text_buckets.MaxTokens
_convert_: all
max_tokens: null # rows x padded width, for each field and rank; null is 4096, or less for a small corpus
field: null # apply max_tokens to this field alone
per_field: null # budgets for single fields, such as {target: 1024}
max_rows: null
max_real_tokens: null # without padding, all fields together
quadratic_length: null # a row of width w costs w + w * w / this
row_multiple: 1
width_multiple: 1
noise: null # relative noise on lengths; null adds only what the corpus needs
shuffle: true
sort_by: null # a field: rows in a batch go longest first
drop_last: false
