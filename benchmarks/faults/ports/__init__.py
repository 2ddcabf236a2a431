"""Correct ports, each with `convert(weights)`. Cases edit this text, so --verify any change."""
