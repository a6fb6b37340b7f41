"""The REST API. Each resource has a folder, with its routes, its shapes and its logic."""
