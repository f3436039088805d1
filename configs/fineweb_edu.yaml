# FineWeb-Edu streamed from the Hub, with Granite 4.0's 100k byte-level pieces and a transformer, on 8 GPUs.
# The model exports to `transformers`. It has never been trained at this size.
data:
  dataset: HuggingFaceFW/fineweb-edu
  name: sample-10BT
  streaming: true
  shuffle_tokens: 4e6
  workers: 2
  batch_size: 256
  seq_len: 1024
vocab:
  tokenizer: ibm-granite/granite-4.0-350m
encoder:
  name: transformer
  dim: 768
  layers: 12
  heads: 12
  kv_heads: 4
  rotary_base: 1e5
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
  # Until the decay begins, the run can be lengthened, and a copy of it can be cooled down.
  decay: linear
  hold: 0.8
trainer:
  max_tokens: 1e10
  microbatch_size: 32
  devices: 8
  precision: bf16-mixed
  shard_embeddings: true
  val_every_steps: 1000
