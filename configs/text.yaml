# For anyone's raw text, in any script: lmtrain fit --config text data.train=notes.txt
# by_text_size gives five values: for a text under 10 kB, under 300 kB, under 10 MB, under 100 MB, and beyond.
data:
  batch_size: ${by_text_size:2,8,32,64,128}
  seq_len: ${by_text_size:8,32,48,64,64}
vocab:
  split: auto
  normalize: nfc
encoder:
  name: lstm
  dim: ${by_text_size:32,128,256,512,1024}
  dropout: ${by_text_size:0.3,0.3,0.1,0.1,0}
head:
  name: hsm
  tree: learned_classes
  copy_window: 256
  maxent_order: ${by_text_size:3,5,6,4,3}
optim:
  lr: ${by_text_size:8e-3,8e-3,6e-3,4e-3,2e-3}
  maxent_lr: 0.02
  clip: 0.5
  warmup_steps: ${by_text_size:10,30,50,200,500}
  decay: linear
trainer:
  precision: auto
  max_epochs: ${by_text_size:6,6,3,2,1}
