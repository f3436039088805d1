# wt2_hsm, narrowed and shortened to end within ten minutes.
extends: wt2_hsm
data:
  seq_len: 32
encoder:
  dim: 256
  projection: null
  dropout: 0.2
  locked_dropout: false
  weight_drop: 0
  word_dropout: 0
optim:
  lr: 7e-3
  maxent_lr: 9e-3
  weight_decay: 0.1
  hold: 0.3
trainer:
  max_epochs: 5
  max_time: 570
