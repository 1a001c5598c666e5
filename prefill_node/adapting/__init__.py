"""Gives an ordinary checkpoint a router. The model runs once over a sample, and never changes."""
