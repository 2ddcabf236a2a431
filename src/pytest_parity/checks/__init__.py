"""The checks, one to a file. They return data, and never raise on a difference."""
