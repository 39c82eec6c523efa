# What callbacks=default is in your own app: callbacks that only report, for plain instantiate.
defaults:
  - /callbacks/lr_finder@_here_
  - /callbacks/padding_monitor@_here_
  - _self_

lr_finder:
  apply: false
