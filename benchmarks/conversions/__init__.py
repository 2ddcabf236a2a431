"""Pairs of implementations of one function, from different libraries, to convert between."""
