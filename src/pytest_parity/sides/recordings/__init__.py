"""Recordings: what a reference answered, kept so that it need not be there to be asked again."""
