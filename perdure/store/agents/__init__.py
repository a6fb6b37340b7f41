"""Agents, what they are made of, who may reach them, and how they are deleted."""
