"""Trees, layouts, metrics and tolerances, on numpy alone."""
