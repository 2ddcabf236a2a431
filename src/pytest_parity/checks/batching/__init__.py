"""A batch's rows, and their parts of its outputs."""
