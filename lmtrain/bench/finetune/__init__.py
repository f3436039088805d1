"""Fine-tuning beside `transformers`: `python -m lmtrain.bench.finetune`."""
