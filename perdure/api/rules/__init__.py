"""Tool rules and flows."""
