# The exportable transformer over XLM-RoBERTa's 250,002 pieces, for comparing its head with the full softmax.
extends: exportable.yaml
data:
  batch_size: 16
vocab:
  learn: null
  max_size: null
  tokenizer: FacebookAI/xlm-roberta-base
trainer:
  compile: false
  max_steps: 300
