"""Long erasures and purges."""
