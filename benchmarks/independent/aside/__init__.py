"""Pairs whose sides are built differently. They are scored, and never developed on."""
