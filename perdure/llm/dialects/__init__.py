"""The APIs that providers speak: how a prompt becomes a request, and a stream a reply."""
