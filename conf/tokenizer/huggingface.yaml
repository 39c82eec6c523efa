# A pretrained tokenizer. data.tokenizer=NAME does the same.
_target_: lightning_text_buckets.cli.build.pretrained_name
name: ${oc.select:model.name,null} # a Hub name, a folder or a tokenizer.json
