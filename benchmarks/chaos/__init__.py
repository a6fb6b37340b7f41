"""Agents at work while everything under them is killed, and a checker of what they stored."""
