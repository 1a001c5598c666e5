"""Chooses the device and the precision, and says how much memory a node may take."""

import torch

from msa_core.errors import InvalidArgument, Unsupported, quoted

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InvalidArgument(f"{quoted(name)} isn't a device; try cpu, cuda or cuda:1") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    index = device.index or 0
    if accelerator is None or accelerator.type != device.type or index >= torch.accelerator.device_count():
        raise Unsupported(f"this machine, or this build of torch, has no device {name}")
    return torch.device(device.type, index)


def pick_dtype(name: str, stored: str, device: torch.device) -> torch.dtype:
    """`auto` is the checkpoint's `stored` precision where the device is fast at it, else float32."""
    if name != "auto":
        if name not in DTYPES:
            raise InvalidArgument(f"the dtype must be auto or one of {', '.join(DTYPES)}, not {quoted(name)}")
        return DTYPES[name]
    if device.type == "cuda":
        fast = stored == "float16" or torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        fast = device.type == "cpu" and stored == "bfloat16" and torch.cpu._is_amx_tile_supported()
    return DTYPES.get(stored, torch.float32) if fast else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def memory_budget(device: torch.device, fraction: float) -> int | None:
    """The bytes of a GPU that a node may fill; None on other devices."""
    if device.type != "cuda":
        return None
    return int(torch.cuda.get_device_properties(device).total_memory * fraction)
