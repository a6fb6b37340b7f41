"""The providers that a tenant brings."""
