"""Accepting runs, waiting for them, and showing them."""
