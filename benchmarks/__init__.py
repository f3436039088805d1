"""Races, peers and measurements behind docs/benchmarks.md. They run from a checkout, and are not installed."""
