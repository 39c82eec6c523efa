# Random batches of one size, whatever the lengths.
_target_: lightning_text_buckets.FixedSize
_convert_: all
batch_size: 64
shuffle: true
sort_by: null # a field: rows in a batch go longest first
drop_last: false
