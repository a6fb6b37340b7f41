"""Tools, and calls to them from outside a run."""
