"""Calls that wait for approval."""
