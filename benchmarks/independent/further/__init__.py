"""Pairs whose sides are built differently, to develop on."""
