"""How KV is laid out, named and evicted."""
