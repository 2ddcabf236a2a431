"""A seeded sample of every benchmark of verdicts, held against the outcomes that are stored."""
