"""Counts the checks made in this process, so that the plugin can tell a test that made none."""

made = 0
