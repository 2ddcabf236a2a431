"""From the result of a search to what a check returns: findings, places, gaps and notes."""
