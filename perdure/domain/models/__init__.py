"""Models and their providers, and the prompts that they are sent."""
