"""Tools, MCP servers, and the secrets that pass through them."""
