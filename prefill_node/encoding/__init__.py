"""Stage 1: passages in, pooled routing keys and K/V out to the shards."""
