# Batches cut from random pools, each sorted by length.
_target_: lightning_text_buckets.SortedPool
_convert_: all
batch_size: 64 # batch_size and max_tokens are both caps; set either or both
max_tokens: null
pool_batches: 100
field: null # sorts the pools; null is each row's longest
shuffle: true
sort_by: null # a field: rows in a batch go longest first
drop_last: false
