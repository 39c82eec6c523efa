# What the commands that read a corpus share.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
trust_checkpoint: false # true lets a checkpoint run outside code, read the environment and choose where to write
base_url: https://raw.githubusercontent.com # where the presets of the data group are downloaded from

hydra:
  callbacks:
    folder_guard:
      _target_: lightning_text_buckets.cli.commands.run_folders.FolderGuard.active
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  job:
    chdir: false
  help:
    footer: |
      Add --cfg job to a command to see its config without running it.
