"""A prompt's KV on its way from the ranks of a prefill node to those of a decode node.

Each pair of ranks whose parts meet has a ticket, with a piece for each layer that they share. Both ends work out a
piece's slots and heads in the same way, so only its bytes travel.
"""
