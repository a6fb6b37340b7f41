"""Pure types and rules, with no I/O."""
