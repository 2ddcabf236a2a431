"""The search for an input on which two sides differ, and what a recording keeps of it."""
