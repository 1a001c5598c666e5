"""Text to tokens and back. Plain Python, with no I/O after start-up."""
