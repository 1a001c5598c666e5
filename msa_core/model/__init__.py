"""One decoder for MSA, Qwen3, Qwen2 and Llama checkpoints."""
