"""Searching what an agent remembers, and bringing it transcripts from elsewhere."""
