"""Seeded edits to real model code, whose right line is known with nobody choosing the fault."""
