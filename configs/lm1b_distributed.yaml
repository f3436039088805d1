# One Billion Word, 793k words, on 8 GPUs. Reads the benchmark's unpacked archive.
# It aims at the test perplexity of 43.9 that Grave et al. (2017) gave for an LSTM of 2,048. It has never been trained.
data:
  train: ${oc.env:LMTRAIN_DATA,data}/lm1b/training-monolingual.tokenized.shuffled/news.en-*
  valid: ${oc.env:LMTRAIN_DATA,data}/lm1b/heldout-monolingual.tokenized.shuffled/news.en.heldout-00001-of-00050
  test: ${oc.env:LMTRAIN_DATA,data}/lm1b/heldout-monolingual.tokenized.shuffled/news.en.heldout-00000-of-00050
  mode: sentences
  batch_size: 512
  seq_len: 128
vocab:
  max_size: 793470
encoder:
  name: lstm
  dim: 2048
  projection: 512
  layers: 2
  dropout: 0.1
head:
  name: distributed_importance
  negatives: 8192
optim:
  lr: 2e-3
  clip: 0.5
  warmup_steps: 1000
  decay: linear
trainer:
  max_epochs: 3
  devices: 8
  precision: bf16-mixed
  shard_embeddings: true
  val_every_steps: 2000
