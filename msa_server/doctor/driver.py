"""Whether torch can compute on the devices."""

import torch

from msa_core.runtime.cards import first_card
from msa_core.runtime.device import UnusableGpu, pick_devices, require_no_idle_card
from msa_server.doctor.check import Failure

REMEDY = "Name a device that `nvidia-smi` lists, or pass --device cpu"


def find_devices(names: str) -> list[torch.device]:
    """Those named. `auto` and `cuda` stand for every GPU."""
    try:
        if names in ("auto", "cuda") and torch.cuda.is_available():
            return pick_devices("cuda", torch.cuda.device_count())
        if names == "auto":
            require_no_idle_card()
            return [torch.device("cpu")]
        return pick_devices(names, len(names.split(",")))
    except UnusableGpu as error:
        raise Failure(str(error)) from None


def check_driver(devices: list[torch.device]) -> str:
    for device in devices:
        ones = torch.ones(64, 64, device=device)
        if float((ones @ ones).sum()) != 64**3:
            raise Failure(f"a matrix product on {device} is wrong. Take the device out of service, or name another")
    if devices[0].type != "cuda":
        return f"torch {torch.__version__} on {devices[0]}, with {torch.get_num_threads()} thread(s)"
    card = first_card()
    driver = f"driver {card.driver}" if card else "a driver that nvidia-smi doesn't show"
    return f"torch {torch.__version__} with CUDA {torch.version.cuda} and {driver}: {', '.join(map(_name, devices))}"


def _name(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"{device} is {torch.cuda.get_device_name(device)} (sm_{major}{minor})"
