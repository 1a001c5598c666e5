"""Moving tensors: between host and device, and between nodes."""
