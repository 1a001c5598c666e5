"""A shard as it is kept: segments on disk, and the versions of it that are applied in memory."""
