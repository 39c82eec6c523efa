# SciTLDR: abstracts of papers, with summaries of one sentence. Cachola et al. 2020, AI2; Apache-2.0.
defaults:
  - seq2seq
  - _self_

train:
  path: ${oc.select:base_url,https://raw.githubusercontent.com}/allenai/scitldr/5ccad9c00a60ad75c9e04abf7f27d0f53f983b20/SciTLDR-Data/SciTLDR-A/train.jsonl
  sha256: b222771d387be585cfdf5ae957b36757138415a352e0a3e3b23f73f87c3b1119
val:
  path: ${oc.select:base_url,https://raw.githubusercontent.com}/allenai/scitldr/5ccad9c00a60ad75c9e04abf7f27d0f53f983b20/SciTLDR-Data/SciTLDR-A/dev.jsonl
  sha256: 3191fa98ccc09521332b7a1cd63b1930be4e8df125a235ccd31e40329709525e
test:
  path: ${oc.select:base_url,https://raw.githubusercontent.com}/allenai/scitldr/5ccad9c00a60ad75c9e04abf7f27d0f53f983b20/SciTLDR-Data/SciTLDR-A/test.jsonl
  sha256: fb42dd6cd4f4a1928ae8a01a189456fbfe994a07e938bd49f68653933f6503c9
source: source
target: target
