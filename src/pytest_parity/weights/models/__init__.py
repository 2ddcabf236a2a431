"""Pairs the weights of two live models by their structure. `pair_weights.py` is the driver."""
