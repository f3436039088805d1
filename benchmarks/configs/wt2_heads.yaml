# Ten passes over WikiText-2 under a plain LSTM, for comparing heads: no hashed features and no copying.
data:
  train: ${oc.env:LMTRAIN_DATA,data}/wikitext/train.txt.gz
  valid: ${oc.env:LMTRAIN_DATA,data}/wikitext/valid.txt.gz
  test: ${oc.env:LMTRAIN_DATA,data}/wikitext/test.txt.gz
  batch_size: 64
  seq_len: 32
encoder:
  name: lstm
  dim: 128
  dropout: 0.15
head:
  name: hsm
  tie: true
optim:
  lr: 8e-3
  beta2: 0.99
  weight_decay: 0.05
  clip: 0.5
  warmup_steps: 100
  decay: linear
  hold: 0.2
trainer:
  precision: auto
  max_epochs: 10
  val_every_steps: 10200  # only at the end
