"""What prefill and decode nodes' caches have in common: how KV is named, and what is evicted first."""
