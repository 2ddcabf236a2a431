"""Ports in which both sides are other people's code, with model-labelled answers."""
