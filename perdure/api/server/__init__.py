"""The server as a whole: its models, health and probes."""
