# Words, signs and white space, counted from the training split.
_target_: lightning_text_buckets.WordVocab
min_count: 1
max_size: null # the four special tokens included
lowercase: false
