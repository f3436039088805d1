# Six passes over the Penn Treebank, 10,000 words. docs/benchmarks.md says where the files go.
data:
  train: ${oc.env:LMTRAIN_DATA,data}/ptb/train.txt.gz
  valid: ${oc.env:LMTRAIN_DATA,data}/ptb/valid.txt.gz
  test: ${oc.env:LMTRAIN_DATA,data}/ptb/test.txt.gz
  batch_size: 32
  seq_len: 35
encoder:
  name: lstm
  dim: 256
  dropout: 0.4
head:
  name: hsm
  tree: learned_classes
optim:
  lr: 5e-3
  clip: 0.5
  warmup_steps: 50
  decay: linear
trainer:
  max_epochs: 6
