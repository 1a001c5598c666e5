"""Chooses the device and the precision, and says how much memory a node may take."""

import torch

from msa_core.errors import InvalidArgument, Unsupported, quoted
from msa_core.kernels.library import kernels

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


def pick_devices(names: str, ranks: int) -> list[torch.device]:
    """One for each rank: those named, or else the one named and those that follow it."""
    devices = [pick_device(name.strip()) for name in names.split(",")]
    if len(devices) == 1:
        [first] = devices
        devices = [pick_device(f"{first.type}:{(first.index or 0) + rank}") for rank in range(ranks)]
    kinds = {device.type for device in devices}
    if len(devices) != ranks or (kinds != {"cpu"} and (len(kinds) > 1 or len(set(devices)) < ranks)):
        raise InvalidArgument(f"{quoted(names)} isn't a device of its own for each of {ranks} rank(s)")
    return devices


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


def pick_precision(dtype: str, weights: str, stored: str, device: torch.device) -> tuple[torch.dtype, bool]:
    """The dtype, and whether weights are rounded to int8.

    Left to itself it rounds a checkpoint of 16 bits on a CPU that has the kernels and would otherwise widen it.
    """
    picked = pick_dtype(dtype, stored, device)
    if weights not in ("auto", "int8", "full"):
        raise InvalidArgument(f"the weights must be auto, int8 or full, not {quoted(weights)}")
    if weights == "int8":
        if device.type != "cpu" or dtype not in ("auto", "float32"):
            raise Unsupported("int8 weights need a CPU, and float32 as the dtype")
        return torch.float32, True
    widened = device.type == "cpu" and picked == torch.float32 and stored in ("float16", "bfloat16")
    return picked, weights == dtype == "auto" and widened and kernels() is not None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def memory_budget(device: torch.device, fraction: float) -> int | None:
    """The bytes of a GPU that a node may fill; None on other devices."""
    if device.type != "cuda":
        return None
    return int(torch.cuda.get_device_properties(device).total_memory * fraction)
