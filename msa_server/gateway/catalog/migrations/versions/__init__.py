"""One migration per format. Once released, a file here never changes."""
