# A transformer that exports as Qwen3, in a third of the peer's time. The race names its text.
data:
  batch_size: 32
  seq_len: 64
vocab:
  learn: bpe
  max_size: 131072
encoder:
  name: transformer
  dim: 96
  layers: 2
  heads: 2
  feedforward: 192
head:
  name: importance
  tie: true
  negatives: 256
  replacement: false
optim:
  name: muon
  lr: 0.015
  muon_lr: 0.015
  beta1: 0.8
  beta2: 0.99
  weight_decay: 0.02
  warmup_steps: 20
  decay: linear
  hold: 0.35
trainer:
  precision: auto
  compile: true
  max_steps: 3500
