# A low perplexity on GCIDE as running text, in one short pass: a tiny LSTM with copying and hashed features.
extends: gcide_hsm.yaml
input:
  name: features
encoder:
  dim: 64
  skip: true
head:
  tree_width: 0.5
  maxent_order: 3
  copy_window: 256
optim:
  lr: 0.015
  ngram_lr: 7e-3
  beta1: 0
  beta2: 0.99
  rowwise: true
  hold: 0.3
trainer:
  precision: 32-true
