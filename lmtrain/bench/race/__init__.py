"""Perplexity against seconds, beside tuned peers: `python -m lmtrain.bench.race`."""
