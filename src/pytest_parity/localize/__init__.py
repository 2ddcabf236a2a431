"""Where a port first goes wrong: the search, its matcher and its rules."""
