"""Turns results into words and pages. It reads results and nothing else."""
