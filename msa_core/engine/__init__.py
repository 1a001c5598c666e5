"""The engine of prefill and decode nodes: scheduler, KV cache manager and model runner."""
