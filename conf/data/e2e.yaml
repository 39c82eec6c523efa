# E2E: facts about a restaurant, with descriptions. Novikova et al. 2017; CC BY-SA 4.0.
# It trains on the development set, which is small, so its scores are not those of the challenge.
defaults:
  - seq2seq
  - _self_

train:
  path: ${oc.select:base_url,https://raw.githubusercontent.com}/tuetschek/e2e-dataset/ab0d967dd5729ce455ef14ba9ffafc456a335264/devset.csv
  sha256: fc26b78cdb849c80545f513b223d1e051138b43882eeb79e3eb153e689c864f9
test:
  path: ${oc.select:base_url,https://raw.githubusercontent.com}/tuetschek/e2e-dataset/ab0d967dd5729ce455ef14ba9ffafc456a335264/testset_w_refs.csv
  sha256: edc8db685e39bb9824d5bd70c18b1c9b0412d14b527aa960e2d1c8251ee15ccd
predict:
  path: ${oc.select:base_url,https://raw.githubusercontent.com}/tuetschek/e2e-dataset/ab0d967dd5729ce455ef14ba9ffafc456a335264/testset.csv
  sha256: 9b90c8f88feae14d9e1ef37350b14d17294c5958e90a3f1a7846590ee97bdbb9
source: mr
target: ref
group_references: true
