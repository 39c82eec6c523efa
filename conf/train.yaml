# The data chooses the default model, and model=huggingface the tokenizer.
defaults:
  - common
  - _self_
  - trainer: default
  - callbacks: default
  - optional ltb_command: train # only a name, which callbacks/default.yaml reads
  - logger: csv
  - optimizer: null
  - scheduler: null
  - batching: auto
  - tokenizer: ${oc.select:model/own_tokenizer,${oc.select:data/own_tokenizer,word}}
  - model: ${oc.select:data/reference_model,classifier}
  - data: docstrings
  - optional recipe: ${oc.select:model,${oc.select:data/reference_model,none}}_${oc.select:data/reference_model,classifier} # defaults for one model with one kind of data

ckpt_path: null # go on from this checkpoint, with its run's settings
test_checkpoint: auto # the weights to test and export: best or last; auto is best under early stopping
optimized_metric: null # what a sweep's job returns to a sweeper that optimises: a metric's name, or a list of them
check_monitors: true # false lets your own code log a monitored metric only after the sanity check
export: true # whether a Hugging Face model is written to model/
compile: false # true trains the model's networks under torch.compile
compile_backend: inductor
cudnn_attention: false # it builds a plan for each new shape of batch, so allow it only where there are few

# The trainer group chooses the devices. Any other argument of Trainer is added with +trainer.NAME=.
trainer:
  _target_: pytorch_lightning.Trainer
  max_epochs: 8
  max_steps: -1
  max_time: null
  precision: 32-true
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  overfit_batches: 0.0
  fast_dev_run: false
  deterministic: null
  log_every_n_steps: 10
  enable_progress_bar: true
  enable_model_summary: false

hydra:
  # Under SLURM or torchrun, a name that stays the same after a restart takes the place of the date.
  run:
    dir: ${ltb_run_folder:runs/${now:%Y-%m-%d_%H-%M-%S_%f}}
  sweep:
    dir: ${ltb_run_folder:runs/${now:%Y-%m-%d_%H-%M-%S_%f}}
  help:
    app_name: ltb-train
    header: |
      ltb-train trains and tests a model, and leaves its config, checkpoint and metrics in one folder.
      ltb-train data=classification data.train=train.csv data.test=test.csv data.text=text data.label=label
