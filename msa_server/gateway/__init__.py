"""The gateway owns text and the catalog, and leaves tensors to the nodes.

A question's way: `service` takes the call and pins a version of the bank (`answering.view`). The
loop for the checkpoint (`answering.native` or `answering.adapted`) builds a prompt, and `dispatch`
opens a Generate stream to a decode node, which pulls the prompt's KV from a prefill node, which
routes over the memory nodes. Tokens come back, and the loop turns them into events.

A document's way: `documents` splits it and writes it to the `catalog`, and `upkeep` has the
catalog's log encoded onto the shards.
"""
