"""Rounding noise, measured by rerunning the models, and the limits that follow from it."""
