"""The providers' side of each API: `parse` reads a request, `events` streams an answer."""
