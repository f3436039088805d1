# WikiText-2 from the Hub, 33,278 words: an LSTM with a tied tree and copying, for under an hour on a CPU.
# docs/benchmarks.md has what it reached, and a shorter form for ten minutes.
data:
  dataset: Salesforce/wikitext
  name: wikitext-2-v1
  batch_size: 64
  seq_len: 48
input:
  name: features
  word_order: 1
  character_order: 4
  character_rows: 16000
encoder:
  name: lstm
  dim: 640
  projection: 256
  dropout: 0.34
  locked_dropout: true
  weight_drop: 0.27
  word_dropout: 0.08
head:
  name: hsm
  tie: true
  tree: learned_classes
  tree_width: 2
  maxent_order: 3
  maxent_size: 8e6
  copy_window: 4096
  copy_matches: 4
optim:
  lr: 5e-3
  embedding_lr_scale: 0.6
  head_lr_scale: 4
  maxent_lr: 1.5e-3  # low, since these features memorise the text over many passes
  beta1: 0
  beta2: 0.99
  rowwise: true
  weight_decay: 0.12
  clip: 0.5
  warmup_steps: 100
  decay: linear
  hold: 0.2
trainer:
  precision: auto
  max_epochs: 26
  max_time: 3480
  val_every_steps: 2720  # four passes
