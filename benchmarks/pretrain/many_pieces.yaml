# A smaller exportable transformer over XLM-RoBERTa's 250,002 pieces, for comparing its head with the full softmax.
extends: exportable.yaml
data:
  batch_size: 16
  seq_len: 64
vocab:
  learn: null
  max_size: null
  tokenizer: FacebookAI/xlm-roberta-base
encoder:
  dim: 96
  layers: 2
  feedforward: 192
head:
  negatives: 256
optim:
  lr: 0.015
  muon_lr: 0.015
  weight_decay: 0.02
trainer:
  compile: false
  max_steps: 450
