"""Files, and the folders that hold them."""
