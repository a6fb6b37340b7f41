"""Narrow API keys."""
