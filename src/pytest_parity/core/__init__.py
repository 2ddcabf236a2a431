"""Tensors, trees, traces, layouts, metrics and thresholds, on numpy alone."""
