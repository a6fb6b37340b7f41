"""Archives and their passages."""
