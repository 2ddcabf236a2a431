"""Finds a text or a chat that shows where two tokenizers of transformers' are set up otherwise."""
