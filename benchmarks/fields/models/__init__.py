"""Tiny seeded models, each saved with all the files that a published one ships."""
