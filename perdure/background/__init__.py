"""Loops that run in each worker outside Temporal, because they must outlive its database."""
