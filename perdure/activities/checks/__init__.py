"""Runs an agent's checks. They are part of the activity that has the subject at hand, so no workflow knows of them."""
