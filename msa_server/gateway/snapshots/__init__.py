"""A bank as one file, and back. docs/storage.md describes the format."""
