"""What models are built from: weights, linear layers, LoRA and rotary embeddings."""
