"""The interface that the engine runs a model through, and the families behind it."""
