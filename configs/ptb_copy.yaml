# A low perplexity on the Penn Treebank in ten minutes on 2 cores.
extends: ptb_hsm.yaml
data:
  batch_size: 64
  seq_len: 32
input:
  name: features
  character_order: 4
  classes: 100
encoder:
  dim: 192
  dropout: 0.35
  word_dropout: 0.05
  weight_drop: 0.1
  skip: true
head:
  copy_window: 512
optim:
  lr: 8e-3
  ngram_lr: 1e-3
  beta2: 0.99
  weight_decay: 0.2
  hold: 0.3
trainer:
  max_epochs: 10
