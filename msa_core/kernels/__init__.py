"""Kernels in C++ for CPUs and in Triton for GPUs. Each has an oracle in PyTorch, which it must agree with."""
