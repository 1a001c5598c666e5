"""Which nodes there are, and calls to them that survive a failure."""
