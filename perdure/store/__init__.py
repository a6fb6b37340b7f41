"""Postgres: the schema, its migrations, and the records of agents and runs."""
