# WikiText-103 from the Hub, 267,735 words, with a hierarchical softmax. Sized for a GPU.
# It aims at the test perplexity of 40.8 that Grave et al. (2017) gave for an LSTM with a cache, and has never been
# trained on this text. It has input features and copying because they helped on GCIDE, PTB and text8.
data:
  dataset: Salesforce/wikitext
  name: wikitext-103-v1
  batch_size: 128
  seq_len: 64
input:
  name: features
  ngram_rows: 1e6
encoder:
  name: lstm
  dim: 1024
  projection: 512
  dropout: 0.1
  skip: true
head:
  name: hsm
  tree: learned_classes
  copy_window: 1024
  copy_matches: 3
optim:
  lr: 2e-3
  ngram_lr: 2e-3
  clip: 0.5
  warmup_steps: 500
  decay: linear
trainer:
  precision: auto
  max_epochs: 5
  val_every_steps: 2000
