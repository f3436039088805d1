# A low perplexity on the Penn Treebank: ptb_hsm with copying, input features and nine passes.
extends: ptb_hsm.yaml
data:
  batch_size: 64
  seq_len: 32
input:
  name: features
  character_order: 4
  classes: 100
encoder:
  dim: 224
  dropout: 0.35
  word_dropout: 0.05
  weight_drop: 0.1
  skip: true
head:
  copy_window: 1024
optim:
  lr: 8e-3
  ngram_lr: 5e-4
  beta2: 0.99
  weight_decay: 0.25
  hold: 0.1
trainer:
  max_epochs: 9
