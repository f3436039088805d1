"""One program for each figure that is no race: `python -m benchmarks.measure.NAME`."""
