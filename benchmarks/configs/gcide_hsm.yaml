# One pass over the GCIDE dictionary, 117,442 words. benchmarks/make_gcide.py builds the text.
data:
  train: ${oc.env:LMTRAIN_DATA,data}/gcide/train.txt.gz
  valid: ${oc.env:LMTRAIN_DATA,data}/gcide/valid.txt.gz
  test: ${oc.env:LMTRAIN_DATA,data}/gcide/test.txt.gz
  batch_size: 64
  seq_len: 32
encoder:
  name: lstm
  dim: 256
head:
  name: hsm
  tree: learned_classes
optim:
  lr: 6e-3
  clip: 0.5
  warmup_steps: 50
  decay: linear
trainer:
  precision: auto
  max_epochs: 1
