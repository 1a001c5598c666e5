"""GPU kernels in Triton. Only msa_core.kernels.operators imports them, at their first launch.

Each launcher has the name and the arguments of its oracle. A tensor's last dimension must be contiguous.

Triton compiles a kernel again when an integer becomes 1 or a multiple of 16, or a pointer's alignment changes.
Whatever varies from step to step is therefore listed under `do_not_specialize`, so one warm-up covers every batch.
"""
