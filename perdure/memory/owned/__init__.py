"""All that an agent owns. Export, import, fork, erase and delete each go through `registry.OWNED`."""
