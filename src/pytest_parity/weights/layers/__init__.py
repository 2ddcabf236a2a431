"""Pairs the modules of two models by their weights' fingerprints, for the search in `bisect`."""
