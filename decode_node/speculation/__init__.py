"""Speculative decoding: guessing tokens that a step then checks."""
