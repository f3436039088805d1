# Under a perplexity of 40 on GCIDE as soon as possible: a tiny LSTM, n-gram features, and half of one pass.
extends: gcide_hsm.yaml
data:
  mode: sentences
  seq_len: 64
encoder:
  dim: 48
head:
  tree_width: 0.25
  maxent_order: 3
optim:
  lr: 0.025
  maxent_lr: 0.1
  warmup_steps: 20
trainer:
  precision: 32-true
  max_epochs: null
  max_steps: 850
