"""The SQL database that is the only source of truth. Shards are derived from it.

Every write appends to the bank's log. A change has a `position`, and takes effect at a `version`,
which is the position of the last change of its document's write. So any position is a consistent
snapshot, in which each document is wholly old or wholly new.

The modules here are plain functions of a connection. `Database` runs them in a transaction, and
the writers of one bank take turns, so none of them locks a row.
"""
