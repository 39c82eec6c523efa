# A small Transformer encoder, for data=classification.
_target_: lightning_text_buckets.models.TransformerClassifier.from_data
width: 128
layers: 1
heads: 4
dropout: 0.2
label_smoothing: 0.0
optimizer: ${oc.select:optimizer,null} # null is AdamW
scheduler: ${oc.select:scheduler,null} # null is the linear one
weight_decay: null # the optimizer's: 0.01 for AdamW
lr: null # found by LRFinder, or else the model's default
max_suggested_lr: null # the most that LRFinder may suggest
