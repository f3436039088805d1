# Under a perplexity of 40 on GCIDE's lines as soon as possible: a tiny LSTM, and two fifths of one pass.
extends: gcide_hsm.yaml
data:
  mode: sentences
  seq_len: 64
input:
  name: features
encoder:
  dim: 48
  skip: true
head:
  tree_width: 0.25
  copy_window: 64
optim:
  lr: 0.025
  ngram_lr: 0.01
  beta1: 0
  rowwise: true
  warmup_steps: 20
  hold: 0.3
trainer:
  precision: 32-true
  max_epochs: null
  max_steps: 680
