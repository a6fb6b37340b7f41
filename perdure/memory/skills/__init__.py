"""Skills: procedures that an agent opens when it needs them."""
