# WikiText-103 from the Hub, 267,735 words, with a hierarchical softmax. Sized for a GPU.
# It aims at the test perplexity of 40.8 that Grave et al. (2017) gave for an LSTM with a cache, and has never been
# trained on this text. It is tied and has no hashed bigrams because a narrower model did better so in five passes
# over text8.
data:
  dataset: Salesforce/wikitext
  name: wikitext-103-v1
  batch_size: 128
  seq_len: 64
encoder:
  name: lstm
  dim: 1024
  projection: 512
  dropout: 0.1
head:
  name: hsm
  tie: true
  tree: learned_classes
  copy_window: 1024
  copy_matches: 3
  copy_keys: states  # a cache's keys take more launches on a GPU, and haven't been tried at this size
optim:
  lr: 2e-3
  head_lr_scale: 2
  clip: 0.5
  warmup_steps: 500
  decay: linear
trainer:
  precision: auto
  max_epochs: 5
  val_every_steps: 2000
