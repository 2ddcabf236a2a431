"""Pairs the tensors of two checkpoints by name and value. `match_tensors.py` is the driver."""
