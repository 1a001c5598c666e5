"""Tensor parallelism: a node of several processes, each with some of every layer's heads."""
