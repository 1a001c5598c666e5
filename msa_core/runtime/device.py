"""Chooses the device and the precision, and says how much memory a node may take."""

import re
import warnings

import torch

from msa_core.errors import InvalidArgument, Unsupported, describe, quoted
from msa_core.kernels.library import kernels
from msa_core.runtime.cards import cpu_build_problem, driver_problem, first_card, warn_of_idle_card

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class UnusableGpu(Unsupported):
    """There is a GPU, but torch can't use it. The message has the cause and the remedy."""


def pick_device(name: str) -> torch.device:
    """`auto` refuses a GPU that a CUDA build of torch can't use, and warns of one beside a CPU build."""
    if name == "auto":
        name = _automatic_device()
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InvalidArgument(f"{quoted(name)} isn't a device; try cpu, cuda or cuda:1") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "cuda" and not _cuda_is_available():
        require_no_idle_card()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    index = device.index or 0
    if accelerator is None or accelerator.type != device.type or index >= torch.accelerator.device_count():
        raise Unsupported(f"this machine, or this build of torch, has no device {name}")
    if device.type == "cuda":
        _require_architecture(index)
    return torch.device(device.type, index)


def require_no_idle_card() -> None:
    """For when torch finds no GPU: raises UnusableGpu if the driver lists one."""
    card = first_card()
    if card is None:
        return
    if torch.version.cuda is None:
        raise UnusableGpu(cpu_build_problem(card, torch.__version__))
    failure = "it finds no device"
    try:
        torch.cuda.init()
    except Exception as error:
        failure = describe(error)
    raise UnusableGpu(driver_problem(card, torch.version.cuda, failure))


def _automatic_device() -> str:
    if _cuda_is_available():
        return "cuda"
    if torch.version.cuda is None:
        warn_of_idle_card(torch.__version__)
    else:
        require_no_idle_card()
    return "cpu"


def _cuda_is_available() -> bool:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization")  # Our own message has the cause, and a remedy.
        return torch.cuda.is_available()


def _require_architecture(index: int) -> None:
    """Otherwise the first operation fails, with "no kernel image is available"."""
    built = torch.cuda.get_arch_list() if torch.version.cuda else []
    capability = torch.cuda.get_device_capability(index)
    if built and not any(_runs_on(code, capability) for code in built):
        raise UnusableGpu(
            f"the {torch.cuda.get_device_name(index)} is sm_{capability[0]}{capability[1]}, and torch "
            f"{torch.__version__} has code only for {', '.join(built)}. Install a build of torch that has it "
            "(Blackwell needs one for CUDA 12.8 or later), or pass --device cpu"
        )


def _runs_on(code: str, capability: tuple[int, int]) -> bool:
    """Machine code (`sm_86`) runs on later cards of its generation, and PTX (`compute_86`) on every later card."""
    oldest = divmod(int(re.sub(r"\D", "", code)), 10)
    return oldest <= capability and (code.startswith("compute") or oldest[0] == capability[0])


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


def pick_precision(dtype: str, weights: str, stored: str, device: torch.device) -> tuple[torch.dtype, int]:
    """The dtype, and the bits that weights are rounded to, or 0.

    Left to itself it rounds a checkpoint of 16 bits to 8 on a CPU that has the kernels and would otherwise widen it.
    """
    picked = pick_dtype(dtype, stored, device)
    if weights not in ("auto", "int8", "int4", "full"):
        raise InvalidArgument(f"the weights must be auto, int8, int4 or full, not {quoted(weights)}")
    if weights in ("int8", "int4"):
        if device.type != "cpu" or dtype not in ("auto", "float32"):
            raise Unsupported(f"{weights} weights need a CPU, and float32 as the dtype")
        if weights == "int4" and not kernels():
            raise Unsupported("int4 weights need the compiled CPU kernels; `msa doctor` says if they are here")
        return torch.float32, int(weights.removeprefix("int"))
    widened = device.type == "cpu" and picked == torch.float32 and stored in ("float16", "bfloat16")
    return picked, 8 if weights == dtype == "auto" and widened and kernels() else 0


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def memory_budget(device: torch.device, fraction: float) -> int | None:
    """The bytes of a GPU that a node may fill; None on other devices."""
    if device.type != "cuda":
        return None
    return int(torch.cuda.get_device_properties(device).total_memory * fraction)


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)
