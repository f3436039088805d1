"""Perplexity against seconds, beside tuned peers: `python -m benchmarks.race`."""
