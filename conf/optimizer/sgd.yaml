# Stochastic gradient descent.
_target_: torch.optim.SGD
_partial_: true
_convert_: all
lr: null # model.lr, or else found by LRFinder
weight_decay: 0.0
momentum: 0.9
nesterov: false
