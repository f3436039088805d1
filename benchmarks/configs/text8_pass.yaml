# The lowest perplexity on text8 in five minutes on two cores: one pass.
extends: text8_sprint.yaml
data:
  batch_size: 96
input:
  ngram_rows: 8e5
encoder:
  dim: 256
  projection: 128
head:
  maxent_size: 6e7
  copy_window: 2048
optim:
  lr: 7.5e-3
  embedding_lr_scale: 0.6
  maxent_lr: 0.025
  hold: 0.4
trainer:
  max_time: null
