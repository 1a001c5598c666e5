"""All of a cluster's banks, keys and usage, saved through its API. docs/storage.md describes the format.

`places` holds files in a folder or a bucket, and `backups` says which files make a backup.
"""
