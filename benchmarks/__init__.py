"""Measurements of accuracy and speed. Run each with `python -m benchmarks.NAME`."""
