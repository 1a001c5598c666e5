"""What a gateway does in the background. Any gateway may do any of it, and all it needs is in the catalog.

The `indexer` gets each bank's log onto the shards, through the `feeder`. The `keeper` moves passages
between shards, reindexes, purges and compacts. `presence` tells other gateways what this one is using.
"""
