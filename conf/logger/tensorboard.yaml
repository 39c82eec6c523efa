# Event files, in the run folder. Needs the tensorboard package.
tensorboard:
  _target_: pytorch_lightning.loggers.TensorBoardLogger
  save_dir: ${hydra:runtime.output_dir}
  name: ""
  version: ""
