# wt103_hsm with the full softmax, as the reference for quality. It has the same aim, and has never been trained.
extends: wt103_hsm.yaml
head:
  name: softmax
optim:
  embedding_lr_scale: 2  # the rate of the tied rows, as under the tree
