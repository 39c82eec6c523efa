# Sweeps the learning rate, and trains at the rate that it finds.
lr_finder:
  _target_: lightning_text_buckets.LRFinder
  start_lr: null # 1e-6, and up to 1e-4 in a sweep that is shortened
  end_lr: 1.0
  num_steps: null # a quarter of the run's steps, from 40 to 70; fewer for a pretrained model
  spacing: exponential # or linear
  smoothing: 0.03
  divergence: 4.0
  accumulate_grad_batches: null # the Trainer's
  val_batches: 0
  rule: valley # or steepest, minimum
  max_suggestion: ${oc.select:model.max_suggested_lr,null} # null is the model's own cap
  apply: true
  dirpath: null # the logger's folder
