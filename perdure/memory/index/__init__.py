"""The search index that every kind of memory writes to."""
