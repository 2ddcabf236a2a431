"""Runs one side of a comparison, wherever its models live: here, in a worker or in a recording."""
