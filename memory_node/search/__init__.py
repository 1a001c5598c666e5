"""Routing keys, and the search among them for the passages that score highest against a query."""
