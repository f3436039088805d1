# The model of Baevski and Auli (2019), with its 247M parameters, on 8 GPUs. It has never been trained.
# Unlike theirs, it has rotary positions and GELU, and one cosine cycle in place of four.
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
  dim: 1024
  layers: 16
  heads: 8
  feedforward: 4096
  dropout: 0.3
  attention_dropout: 0.1
head:
  name: adaptive
  cutoffs: [20000, 60000]
  shrink: 4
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
