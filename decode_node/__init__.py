"""KV intake, continuous batching and sampling."""
