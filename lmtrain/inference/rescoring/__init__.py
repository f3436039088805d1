"""Rescoring a speech recogniser's n-best lists and lattices. `job.py` has the path that both take. Private."""
