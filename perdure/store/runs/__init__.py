"""Conversations, and the runs in them with all that those wait for, say and cost."""
