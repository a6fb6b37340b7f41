"""Letta's request and response shapes, and their translation to and from the domain."""
