# A transformer that exports as Qwen3, sized for a third of the peer's time. The race names its text.
data:
  batch_size: 12
  seq_len: 256
vocab:
  learn: bpe
  max_size: 32768
encoder:
  name: transformer
  dim: 128
  layers: 3
  heads: 2
  feedforward: 256
head:
  name: importance
  tie: true
  negatives: 512
  replacement: false
optim:
  name: muon
  lr: 0.012
  muon_lr: 0.012
  beta1: 0.8
  beta2: 0.99
  weight_decay: 0.06
  warmup_steps: 20
  decay: linear
  hold: 0.35
trainer:
  precision: auto
  compile: true
  max_steps: 4200
