"""Installs and supervises a local Postgres and Temporal."""
