"""What routes do when it takes more than one call, or several routes share it."""
