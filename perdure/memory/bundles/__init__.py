"""Export, import and fork: an agent as plain records."""
