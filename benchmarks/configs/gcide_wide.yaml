# gcide_copy with four times the width, for a lower perplexity.
extends: gcide_copy.yaml
encoder:
  dim: 320
head:
  tree_width: 0.75
  copy_window: 512
optim:
  lr: 5e-3
  ngram_lr: 2.5e-3
  maxent_lr: 0.03
