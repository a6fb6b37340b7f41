"""Tool rules and flows, and the machine that enforces them."""
