# Random batches from within ranges of length.
_target_: lightning_text_buckets.Buckets
_convert_: all
num_buckets: null # 10, unless boundaries are given
boundaries: null # the longest length of each bucket, such as [16, 32, 64]
spacing: optimal # or quantile, uniform
batch_size: null # batch_size and max_tokens are both caps; set either or both
max_tokens: null # with no batch_size, null is 4096, or less for a small corpus
field: null # picks the bucket; null is each row's longest
static_shapes: false # one shape a bucket, for torch.compile
shuffle: true
sort_by: null # a field: rows in a batch go longest first
drop_last: false
