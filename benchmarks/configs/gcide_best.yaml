# A low perplexity on GCIDE's independent lines, in two passes. A third pass gains almost nothing.
extends: gcide_hsm.yaml
data:
  mode: sentences
  seq_len: 64
encoder:
  dim: 256
head:
  maxent_order: 3
optim:
  lr: 8e-3
  maxent_lr: 0.03
trainer:
  max_epochs: 2
