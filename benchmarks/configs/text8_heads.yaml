# One pass over text8 under a plain LSTM, for comparing heads: no hashed features and no copying.
extends: text8.yaml
run:
  recipe: plain
data:
  batch_size: 64
  seq_len: 32
encoder:
  dim: 128
optim:
  lr: 8e-3
  beta2: 0.99
  clip: 0.5
  warmup_steps: 100
  decay: linear
trainer:
  precision: bf16-mixed
  max_epochs: 1
