# The model is not built. Its group is here since data= chooses one, and it may choose the tokenizer.
defaults:
  - common
  - _self_
  - batching: max_tokens
  - tokenizer: ${oc.select:model/own_tokenizer,${oc.select:data/own_tokenizer,word}}
  - model: ${oc.select:data/reference_model,classifier}
  - data: docstrings

ckpt_path: null # report on the data of this checkpoint's run
world_size: 1
output: ${hydra:runtime.output_dir}/report.png

hydra:
  help:
    app_name: ltb-report
    header: |
      ltb-report shows a corpus's lengths, and what each batching policy would make of them. It trains nothing.
      ltb-report data=classification data.train=train.csv data.text=text data.label=label world_size=8
