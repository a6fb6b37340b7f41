"""Users' Python tools, and their sandbox."""
