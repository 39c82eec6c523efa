# The model is not built. Its group is here since data= chooses one, and it may choose the tokenizer.
defaults:
  - common
  - _self_
  - engine: local
  - batching: auto
  - tokenizer: ${oc.select:model/own_tokenizer,${oc.select:data/own_tokenizer,word}}
  - model: ${oc.select:data/reference_model,classifier}
  - data: docstrings
  - optional recipe: ${oc.select:model,${oc.select:data/reference_model,none}}_${oc.select:data/reference_model,classifier}

ckpt_path: null # prepare with this checkpoint's settings, tokenizer and classes

hydra:
  run:
    dir: .
  output_subdir: null
  help:
    app_name: ltb-prepare
    header: |
      ltb-prepare tokenizes the splits into the cache, and trains nothing. Give it the job's data, model and tokenizer.
      ltb-prepare data=causal_lm 'data.train="shards/*.jsonl"' tokenizer=huggingface tokenizer.name=gpt2 engine=dask
