"""Speech recognition on synthetic speech: `python -m benchmarks.speech`."""
