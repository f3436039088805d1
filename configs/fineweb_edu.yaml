# FineWeb-Edu streamed from the Hub, with XLM-RoBERTa's 250k pieces and a transformer, on 8 GPUs.
# No published figure has this text and these pieces. It has never been trained.
data:
  dataset: HuggingFaceFW/fineweb-edu
  name: sample-10BT
  streaming: true
  shuffle_tokens: 4e6
  workers: 2
  batch_size: 256
  seq_len: 1024
vocab:
  tokenizer: FacebookAI/xlm-roberta-base
encoder:
  name: transformer
  dim: 768
  layers: 12
  heads: 12
head:
  name: distributed_importance
  negatives: 16384
optim:
  lr: 6e-4
  embedding_lr_scale: 4
  head_lr_scale: 4
  beta2: 0.95
  weight_decay: 0.1
  warmup_steps: 1000
  decay: cosine
trainer:
  max_steps: 40000
  devices: 8
  precision: bf16-mixed
  shard_embeddings: true
  val_every_steps: 1000
