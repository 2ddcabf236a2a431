"""The source lines that a finding cites. `lines.py` chooses among those that the rest score."""
