"""Conversations, runs and steps, and what crosses Temporal about them."""
