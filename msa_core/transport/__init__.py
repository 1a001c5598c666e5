"""Moving tensors: between host and device, and between nodes.

Small tensors ride in gRPC messages, as `frames`. Large ones are transferred:

1. The sender copies each piece into a buffer of its `slabs`, and files it under a ticket (`sender`).
2. The receiver pulls the ticket, and hears over gRPC where each piece lies (`receiver`).
3. It has a transport bring the piece into `rows` of its own memory: `shared_memory`, `cuda_ipc`, `nixl` or `streamed`.

The receiver begins every write to its memory, and returns only once that write has landed or no longer can.
"""
