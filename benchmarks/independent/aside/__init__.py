"""Pairs whose sides are built differently. They were kept unread for a first score."""
