"""Connections, the schema and its migrations, and what all queries share."""
