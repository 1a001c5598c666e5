"""Causal attention behind one interface, over the paged KV cache or over packed sequences."""
