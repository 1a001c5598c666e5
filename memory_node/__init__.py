"""One replica of one shard of every bank: segments on disk, scoring and fetching."""
