"""The Python client. `msa_server` itself exports what is public.

`asynchronous` has the calls, over a gateway behind a port (`connection`) or in this process
(`embedded`). `blocking` runs the same calls on a `loop` of its own.
"""
