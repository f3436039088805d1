# Baevski and Auli's (2019) transformer with adaptive inputs, with fairseq's settings, on 8 GPUs.
# It aims at their test perplexity of 18.7, and has never been trained. Unlike theirs, its head has biases.
data:
  dataset: Salesforce/wikitext
  name: wikitext-103-v1
  batch_size: 8
  seq_len: 3072
input:
  name: adaptive
  cutoffs: [20000, 60000]
  shrink: 4
encoder:
  name: transformer
  design: sinusoidal
  dim: 1024
  layers: 16
  heads: 8
  feedforward: 4096
  dropout: 0.3
  attention_dropout: 0.1
  activation_dropout: 0.1
  stride: 512  # so that evaluation scores 512 tokens at a time, after a context of 2,560
head:
  name: adaptive
  cutoffs: [20000, 60000]
  shrink: 4
  dropout: 0.2
  tie: true
optim:
  name: sgd
  lr: 1
  momentum: 0.99
  clip: 0.1
  warmup_steps: 16000
  decay: cosine
  floor: 1e-4
trainer:
  max_steps: 286000
  accumulate_grad_batches: 3
  devices: 8
  precision: bf16-mixed
  val_every_steps: 2000
