"""A node of several processes: pipeline stages of layers, each shared by ranks that have some of its heads."""
