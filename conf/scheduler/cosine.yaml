# After the warm-up, the rate falls to 0 along half a cosine.
_target_: lightning_text_buckets.models.CosineSchedule
_partial_: true
warmup: 0.1 # a share of the run's steps or, from 1, a number of steps
