"""Finds a checkpoint's files and reads what every role needs from them, without torch."""

from msa_core.checkpoint.architecture import Architecture, NativeRouting
from msa_core.checkpoint.folder import Checkpoint, read_json

__all__ = ["Architecture", "Checkpoint", "NativeRouting", "read_json"]
