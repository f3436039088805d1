# A minute or two on the source of Python's standard library. No download.
extends: text.yaml
data:
  dataset: builtin:python-stdlib
vocab:
  split: whitespace
encoder:
  dim: 96
trainer:
  max_epochs: 1
