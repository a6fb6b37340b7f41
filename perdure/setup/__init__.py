"""Changes how an agent is set up. The API does that on request, and a worker when a template has a new version."""
