"""gRPC plumbing. A service is a plain object that takes and returns protobuf messages.

`server` puts one behind a port and `remote` gives the same interface for one behind a port, so a
caller can't tell an embedded node from a distant one.
"""
