# A perplexity of about 40 in fewer steps than gcide_fast: a wider tree, 4-gram features and a rate that stays high.
extends: gcide_fast.yaml
head:
  tree_width: 0.5
  maxent_order: 4
optim:
  lr: 0.032
  embedding_lr_scale: 0.7
  maxent_lr: 0.06
  beta1: 0
  beta2: 0.99
  rowwise: true
  hold: 0.5
trainer:
  max_steps: 560
