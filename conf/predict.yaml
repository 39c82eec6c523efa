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
output: ${hydra:runtime.output_dir}/predictions.jsonl # or .csv, .tsv, .parquet; any other gives plain lines
scores: false # true adds the probability of each class
cudnn_attention: false # it builds a plan for each new shape of batch, so allow it only where there are few

trainer:
  _target_: pytorch_lightning.Trainer
  precision: 32-true
  enable_progress_bar: true

hydra:
  help:
    app_name: ltb-predict
    header: |
      ltb-predict writes one prediction for each row of a file, in the file's order.
      ltb-predict ckpt_path=runs/NAME/last.ckpt data.predict=new.csv output=predictions.jsonl
      ltb-predict model.name=runs/NAME/model data.predict=new.csv
