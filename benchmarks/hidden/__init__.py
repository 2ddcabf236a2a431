"""Porting faults that a short, unpadded, single-row input hides."""
