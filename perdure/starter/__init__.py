"""Starts and signals agents' workflows. Light enough for other services to import."""
