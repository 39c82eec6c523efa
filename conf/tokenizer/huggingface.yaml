# A pretrained tokenizer. data.tokenizer=NAME does the same.
_target_: lightning_text_buckets.cli.tokenizer.pretrained
name: ${oc.select:model.name,null} # a Hub name, a folder or a tokenizer.json
src_lang: null # for mBART, NLLB and M2M100: the codes of the two languages, such as en_XX and de_DE
tgt_lang: null
