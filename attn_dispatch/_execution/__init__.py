"""How a call runs: gathering its arguments, routes and their cache, and adaptation."""
