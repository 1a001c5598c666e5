"""Fatal errors. As with CUDA, one ends the use of every device in the process."""

import torch

ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"
DEVICE_ASSERT = "CUDA error: device-side assert triggered"

_fatal = None


class Hazard(AssertionError):
    """Something that CUDA would allow, and that would then give wrong results some of the time."""


def inject_fatal_error(message=ILLEGAL_ACCESS):
    """From now on every launch, copy and wait fails."""
    global _fatal
    _fatal = message


def clear_fatal_error():
    global _fatal
    _fatal = None


def require_healthy():
    if _fatal:
        raise torch.AcceleratorError(_fatal)
