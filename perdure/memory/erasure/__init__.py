"""Erases a message, passage or fact, and every copy that Perdure made of it."""
