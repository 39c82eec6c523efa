# After the warm-up, the rate falls as the inverse square root of the step.
_target_: lightning_text_buckets.models.InverseSqrtSchedule
_partial_: true
warmup: 0.1 # a share of the run's steps or, from 1, a number of steps
