"""API keys: who may call what, on which banks, and how often."""
