# Whole rows end to end, with other rows beside them in each epoch. Evaluation is padded.
_target_: lightning_text_buckets.Packed
_convert_: all
max_tokens: null # sequences x width, for each field and rank; null is 4096, or less for a small corpus
width: auto # the longest row, rounded up to 64; or a number; or tight, to suit each batch; or null for one flat sequence
static_shapes: false # true gives every batch one shape
shuffle: true
sort_by: null
drop_last: false
