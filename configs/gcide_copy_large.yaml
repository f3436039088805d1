# Under a perplexity of 21 on GCIDE within a quarter of an hour on 2 cores.
extends: gcide_copy.yaml
encoder:
  dim: 192
head:
  copy_window: 512
optim:
  lr: 8e-3
  ngram_lr: 5e-3
  maxent_lr: 0.05
