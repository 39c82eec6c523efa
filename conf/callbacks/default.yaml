# ltb-train has switches and checkpoints that another app could not build. See default_callbacks/.
defaults:
  - /default_callbacks@_here_: ${oc.select:ltb_command,app}
