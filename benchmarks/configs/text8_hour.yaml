# The lowest perplexity on text8 within an hour. Over several passes, hashed n-grams memorise the text, so the
# input has none, and the max-ent features learn slowly.
extends: text8.yaml
data:
  batch_size: 128
input:
  word_order: 1
  classes: 211  # as many as the head has, so that words are clustered once
encoder:
  dim: 768
  projection: 256
  dropout: 0.17
head:
  maxent_size: 6e7
  copy_window: 2048
  copy_keys: states
optim:
  lr: 4e-3
  embedding_lr_scale: 1.2
  maxent_lr: 2.5e-3
  weight_decay: 0.1
trainer:
  max_epochs: 4
  max_time: 3400
