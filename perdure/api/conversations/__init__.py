"""An agent's further conversations."""
