"""What `bisect` and `stage` make of a search inside the two models."""
