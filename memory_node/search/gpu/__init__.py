"""Routing keys on a GPU.

`tiles` keeps as many of a shard's keys there as the node's `budget` allows. A `scan` of all its tiles is three
`operators` and a top-k, with one wait for the device. The operators run Triton `kernels`, or on a CPU their `oracles`.
"""
