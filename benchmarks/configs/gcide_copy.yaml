# A low perplexity on GCIDE as running text, in one short pass: a tiny LSTM with copying and hashed features.
extends: gcide_hsm.yaml
input:
  name: features
encoder:
  dim: 80
  skip: true
head:
  tree_width: 0.5
  maxent_order: 3
  copy_window: 320
optim:
  lr: 0.01
  ngram_lr: 4e-3
  maxent_lr: 0.04
  beta1: 0
  beta2: 0.99
  rowwise: true
  weight_decay: 0.03
  hold: 0.1
trainer:
  precision: 32-true
