# The lowest perplexity on text8 in 90 seconds on two cores: a tiny LSTM, on most of one pass.
extends: text8.yaml
data:
  batch_size: 128
input:
  classes: 105  # as many as the head has, so that words are clustered once
  ngram_rows: 4e5
encoder:
  dim: 96
  projection: 64
head:
  tree_width: 0.5
  maxent_size: 3e7
  copy_window: 1024
  copy_keys: states
optim:
  lr: 0.012
  embedding_lr_scale: 0.5
  maxent_lr: 0.03
  hold: 0.4
trainer:
  precision: auto
  max_time: 76
