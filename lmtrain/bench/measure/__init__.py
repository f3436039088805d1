"""One program for each figure that is no race: `python -m lmtrain.bench.measure.NAME`."""
