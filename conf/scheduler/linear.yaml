# After the warm-up, the rate falls in a line to 0.
_target_: lightning_text_buckets.models.LinearSchedule
_partial_: true
warmup: 0.1 # a share of the run's steps or, from 1, a number of steps
