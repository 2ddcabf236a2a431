"""The pair that `parity check` is given, and each of its steps that runs the two models."""
