"""What several roles need: the model, attention, KV blocks, the scheduler and RPC plumbing."""
