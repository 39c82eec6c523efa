# Adam, whose weight decay is a penalty in the loss.
_target_: torch.optim.Adam
_partial_: true
_convert_: all
lr: null # model.lr, or else found by LRFinder
weight_decay: 0.0
betas: [0.9, 0.999]
eps: 1e-8
