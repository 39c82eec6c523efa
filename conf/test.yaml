# The checkpoint of a run of ltb-train replaces the last four choices with its own. Without one, model.name decides them.
defaults:
  - common
  - _self_
  - trainer: default
  - batching: max_tokens
  - tokenizer: ${oc.select:model/own_tokenizer,${oc.select:data/own_tokenizer,word}}
  - model: ${oc.select:data/reference_model,classifier}
  - data: classification

ckpt_path: null
optimized_metric: null # what a sweep's job returns to a sweeper that optimises: a metric's name, or a list of them
cudnn_attention: false # it builds a plan for each new shape of batch, so allow it only where there are few

trainer:
  _target_: pytorch_lightning.Trainer
  precision: 32-true
  enable_progress_bar: true

hydra:
  help:
    app_name: ltb-test
    header: |
      ltb-test scores a checkpoint, an export or a Hub model on a labelled file, and trains nothing.
      ltb-test ckpt_path=runs/NAME/last.ckpt data.test=new.csv
      ltb-test model.name=runs/NAME/model data.test=new.csv
