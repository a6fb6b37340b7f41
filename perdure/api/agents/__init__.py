"""Agents: creating, changing and showing them."""
