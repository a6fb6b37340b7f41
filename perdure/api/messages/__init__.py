"""Sending messages, and reading what was said."""
