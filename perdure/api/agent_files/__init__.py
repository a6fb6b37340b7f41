"""Agent files: reading Letta's `.af` format into a bundle, and writing a bundle as one."""
