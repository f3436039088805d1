# A minute or two on the source of Python's standard library. No download.
data:
  dataset: builtin:python-stdlib
  batch_size: 64
  seq_len: 32
input:
  name: features
encoder:
  name: lstm
  dim: 96
  skip: true
head:
  name: hsm
  tree: learned_classes
  tree_width: 0.5
  copy_window: 256
optim:
  lr: 0.012
  beta1: 0
  rowwise: true
  clip: 0.5
  warmup_steps: 30
  decay: linear
  hold: 0.3
trainer:
  max_epochs: 1
