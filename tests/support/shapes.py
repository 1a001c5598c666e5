"""A model's shape in which no size is a power of two, so that every mask of a kernel is needed."""

from msa_core.selftest.attention import Heads
from msa_core.selftest.operators import ModelShape

ODD = ModelShape(hidden=72, mlp=1100, heads=Heads(query=6, kv=2, size=24), block_size=5)
