# The command reads `enabled`, and gives the other keys to the _target_.
checkpoint:
  enabled: true
  _target_: lightning_text_buckets.cli.checkpoints.LastCheckpoint
  every_n_steps: 1000 # and after each epoch

lr_finder: # sweeps only where the model's lr is null
  enabled: true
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
  dirpath: ${hydra:runtime.output_dir}

budget_finder:
  enabled: false
  _target_: lightning_text_buckets.BudgetFinder
  search: false
  limit: 65536
  headroom: 0.1

padding_monitor:
  enabled: true
  _target_: lightning_text_buckets.PaddingMonitor

best_checkpoint:
  enabled: false
  _target_: pytorch_lightning.callbacks.ModelCheckpoint
  dirpath: ${hydra:runtime.output_dir}/best
  filename: best
  monitor: null # that of early stopping, or else val/loss
  mode: auto # max for a score such as accuracy, min for a loss; an error for a name that tells neither

early_stopping:
  enabled: false
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: val/loss
  mode: auto # max for a score such as accuracy, min for a loss; an error for a name that tells neither
  patience: 3
