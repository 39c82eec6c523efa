defaults:
  - data: docstrings # these three groups come from lightning-text-buckets
  - batching: max_tokens
  - callbacks: default
  - model: topics
  - _self_

hydra:
  searchpath:
    - pkg://lightning_text_buckets.conf
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}

seed: 0

trainer:
  _target_: lightning.Trainer
  default_root_dir: ${hydra:runtime.output_dir}
  max_epochs: 5
  devices: 1
