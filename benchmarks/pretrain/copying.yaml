# A transformer with a tree, copying and hashed n-grams, in a tenth of the peer's time. The race names its text.
data:
  batch_size: 64
  seq_len: 64
vocab:
  learn: bpe
  max_size: 32768
input:
  name: features
  ngram_rows: 4e5
  classes: 91  # as many as the head has, so that pieces are clustered once
encoder:
  name: transformer
  dim: 96
  layers: 2
  heads: 2
head:
  name: hsm
  tree: learned_classes
  tree_width: 0.5
  tie: true
  maxent_order: 3
  maxent_size: 3e7
  copy_window: 1024
  copy_keys: states
  copy_matches: 3
optim:
  name: muon
  lr: 8e-3
  muon_lr: 0.02
  ngram_lr: 3e-3
  maxent_lr: 0.05
  beta1: 0
  beta2: 0.99
  rowwise: true
  weight_decay: 0.02
  warmup_steps: 20
  decay: linear
  hold: 0.35
trainer:
  precision: auto
  compile: true
  max_steps: 1600
