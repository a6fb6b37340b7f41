"""`perdure import --from-letta`: copies a server's agents over its REST API."""
