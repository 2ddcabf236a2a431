"""`transfer`: converting weights, by running both models where inputs are given."""
