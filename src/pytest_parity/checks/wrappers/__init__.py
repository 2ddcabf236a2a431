"""Quantised and sharded sides, made into plain ones before a check begins."""
