"""Causal attention behind one interface, for packed prompts and for paged decoding."""
