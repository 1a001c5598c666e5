"""What routes for an ordinary checkpoint: a sentence encoder and BM25, and then a cross-encoder."""
