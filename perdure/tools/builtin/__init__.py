"""The built-in tools. Add a class here, and list it in `registry`."""
