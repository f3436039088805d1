# The same comparison of heads as wt2_heads.yaml, under a small transformer.
data:
  train: ${oc.env:LMTRAIN_DATA,data}/wikitext/train.txt.gz
  valid: ${oc.env:LMTRAIN_DATA,data}/wikitext/valid.txt.gz
  test: ${oc.env:LMTRAIN_DATA,data}/wikitext/test.txt.gz
  batch_size: 32
  seq_len: 64
encoder:
  name: transformer
  dim: 128
  layers: 2
  heads: 2
  feedforward: 256
  dropout: 0.15
  head_biases: true  # as the tree has
head:
  name: hsm
  tie: true
optim:
  lr: 4e-3
  beta2: 0.99
  weight_decay: 0.05
  clip: 0.5
  warmup_steps: 100
  decay: linear
  hold: 0.2
trainer:
  precision: auto
  compile: true
  max_epochs: 10
  val_every_steps: 10200  # only at the end
