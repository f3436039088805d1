# Fine-tunes a transformers model through sampled negatives: lmtrain fit --config finetune data.train=mine.txt
# Its data, head and optim keys are also the defaults of every pretrained model.
data:
  batch_size: 4
  seq_len: 256
encoder:
  name: hf
  model: HuggingFaceTB/SmolLM2-135M
head:
  name: importance
  negatives: 2048
  replacement: false
optim:
  lr: 2e-4
  warmup_steps: 5
  decay: linear
trainer:
  precision: auto
  log_every_steps: 10
