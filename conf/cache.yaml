defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

cache_dir: null # null is $LTB_CACHE_DIR, or else the user's cache folder
older_than: null # choose the entries that were last used longer ago than this: 90s, 45m, 12h, 30d or 8w
max_size: null # choose the least recently used entries, until the rest fit in this: 500MB, 20GB or 1.5TiB
prune: false # true removes the chosen entries

hydra:
  run:
    dir: .
  output_subdir: null
  job:
    chdir: false
  help:
    app_name: ltb-cache
    template: |
      ltb-cache lists the cache's entries with their corpus, size and last use, and prunes those not in use.
      ltb-cache prune=true older_than=30d max_size=20GB

      $CONFIG
