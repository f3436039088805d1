"""Fine-tuning beside `transformers`: `python -m benchmarks.finetune`."""
