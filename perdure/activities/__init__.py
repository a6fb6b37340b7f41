"""The retryable work that workflows ask for."""
