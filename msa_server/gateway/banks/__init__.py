"""What answering and indexing both need to know of banks."""
