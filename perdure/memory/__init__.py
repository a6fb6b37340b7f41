"""What an agent knows, and how it is compiled into a context."""
