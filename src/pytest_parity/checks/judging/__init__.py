"""The verdict on values, and the last steps of every check."""
