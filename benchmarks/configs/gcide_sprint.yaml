# A perplexity of about 40 on GCIDE's lines, from a seventh of one pass.
extends: gcide_hsm.yaml
data:
  mode: sentences
  seq_len: 64
input:
  name: features
  classes: 128  # as many as the head has, so that words are clustered once
  ngram_rows: 2e5
encoder:
  dim: 64
  skip: true
head:
  tree_width: 0.5
  copy_window: 64
  copy_keys: states
  copy_matches: 2
optim:
  lr: 0.02
  embedding_lr_scale: 0.5
  ngram_lr: 6e-3
  beta1: 0
  beta2: 0.9
  rowwise: true
  warmup_steps: 10
  hold: 0.6
trainer:
  precision: 32-true
  max_epochs: null
  max_steps: 230
