"""Stubs generated from proto/ by `make proto`."""

from msa_core.proto import api_pb2 as api
from msa_core.proto import node_pb2 as node
from msa_core.proto import snapshot_pb2 as snapshot

__all__ = ["api", "node", "snapshot"]
