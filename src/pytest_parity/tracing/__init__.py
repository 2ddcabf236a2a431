"""Measuring noise, pairing the insides of two models, and anchoring one to the other."""
