"""Steps and their prompts."""
