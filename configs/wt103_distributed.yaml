# wt103_hsm on 8 GPUs, with sharded tables and importance sampling. It has the same aim, and has never been trained.
extends: wt103_hsm.yaml
data:
  batch_size: 512
head:
  name: distributed_importance
  negatives: 8192
optim:
  lr: 3e-3
  embedding_lr_scale: 2  # the rate of the tied rows, as under the tree
trainer:
  devices: 8
  precision: bf16-mixed
  shard_embeddings: true
  val_every_steps: 500
