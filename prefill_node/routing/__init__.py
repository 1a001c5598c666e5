"""Stage 2's routing: a prompt's queries, the shards' top-k, and the winners' pooled K/V."""
