"""Brings the shards up to their banks' logs."""
