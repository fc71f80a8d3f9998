"""Benchmarks and their plots, built on the examples. Run them with `python -m`."""
