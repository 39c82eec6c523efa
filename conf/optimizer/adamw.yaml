# Adam with decoupled weight decay.
_target_: torch.optim.AdamW
_partial_: true
_convert_: all
lr: null # model.lr, or else found by LRFinder
weight_decay: 0.01
betas: [0.9, 0.999]
eps: 1e-8
