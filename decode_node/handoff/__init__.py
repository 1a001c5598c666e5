"""How a decode node gets a prompt's KV from a prefill node."""
