"""Reads users' files: corpora and questions."""
