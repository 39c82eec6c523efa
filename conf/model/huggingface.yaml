# A pretrained model with its own tokenizer, for either kind of data. Needs the hf extra.
defaults:
  - override /tokenizer@_global_.tokenizer: huggingface

_target_: lightning_text_buckets.models.HuggingFaceModel.from_data
name: ??? # a Hub name or a folder
max_new_tokens: 200
bleu_tokenizer: null # sacreBLEU's: zh for Chinese, char for any script without spaces
weight_decay: 0.01
lr: null # found by LRFinder, or else the model's default
max_suggested_lr: 1e-4 # the most that LRFinder may suggest: a short sweep does not show forgetting
architecture: null # filled in from a checkpoint
