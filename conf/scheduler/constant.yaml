# After the warm-up, the rate stays at its peak.
_target_: lightning_text_buckets.models.ConstantSchedule
_partial_: true
warmup: 0.1 # a share of the run's steps or, from 1, a number of steps
