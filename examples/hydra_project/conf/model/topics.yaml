_target_: topics.TopicModule

net:
  _target_: topics.MeanOfWords # vocab_size, num_classes and pad_id come from the data
  width: 32

optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 0.03

scheduler:
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  _partial_: true
  patience: 1
