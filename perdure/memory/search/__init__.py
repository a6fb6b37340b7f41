"""Searching that index by words and meaning, and keeping it up to date."""
