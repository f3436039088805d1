"""Speech recognition on synthetic speech: `python -m lmtrain.bench.speech`."""
