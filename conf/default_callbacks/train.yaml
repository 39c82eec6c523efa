# What callbacks=default is in ltb-train, which reads `enabled` and gives the other keys to the _target_.
defaults:
  - /callbacks/lr_finder@_here_
  - /callbacks/budget_finder@_here_
  - /callbacks/padding_monitor@_here_
  - _self_

lr_finder:
  enabled: true # it sweeps only where the model's rate is null
  dirpath: ${hydra:runtime.output_dir}

budget_finder:
  enabled: false

padding_monitor:
  enabled: true

checkpoint:
  enabled: true
  _target_: lightning_text_buckets.cli.checkpoints.LastCheckpoint
  every_n_steps: 1000 # and after each epoch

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
