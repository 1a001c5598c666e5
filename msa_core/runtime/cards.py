"""The NVIDIA cards that this process was given, as their driver lists them, whether or not torch can use them."""

import functools
import logging
import os
import subprocess
from typing import NamedTuple

log = logging.getLogger(__name__)

_QUERY = ("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
_QUERY_SECONDS = 30
# By CUDA's major version, from NVIDIA's release notes.
_OLDEST_DRIVERS = {"12": 525, "13": 580}


class Card(NamedTuple):
    name: str
    driver: str


def first_card() -> Card | None:
    """None without a working driver, or if CUDA_VISIBLE_DEVICES hides every card."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        listing = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_QUERY_SECONDS, check=False)
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        _warn_once(f"nvidia-smi didn't answer in {_QUERY_SECONDS} s, so NVIDIA's driver may be stuck")
        return None
    line = (listing.stdout or listing.stderr).strip().partition("\n")[0]
    if listing.returncode:
        _warn_once(f"NVIDIA's driver is installed but gives no GPU: {line}")
        return None
    name, _, driver = line.rpartition(", ")
    return Card(name, driver) if name else None


def cpu_build_problem(card: Card, torch_version: str) -> str:
    return (
        f"torch {torch_version} is built without CUDA, so it can't use this machine's {card.name}. "
        "Install a CUDA build of torch, or pass --device cpu"
    )


def driver_problem(card: Card, cuda_version: str, failure: str) -> str:
    """Why a CUDA build of torch can't use the card. `failure` is what torch says."""
    oldest = _OLDEST_DRIVERS.get(cuda_version.partition(".")[0], 0)
    major = card.driver.partition(".")[0]
    if major.isdecimal() and int(major) < oldest:
        return (
            f"the {card.name} has driver {card.driver}, which is too old for this torch's CUDA {cuda_version}. "
            f"Install driver {oldest} or newer, or a torch built for an older CUDA, or pass --device cpu"
        )
    return (
        f"torch, built for CUDA {cuda_version}, can't use the {card.name} with driver {card.driver} ({failure}). "
        "Check the driver and CUDA_VISIBLE_DEVICES, or pass --device cpu"
    )


def warn_of_idle_card(torch_version: str) -> None:
    """For a CPU build of torch. Someone may have chosen it, so this is no error."""
    if card := first_card():
        _warn_once(f"running on the CPU: {cpu_build_problem(card, torch_version)}")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
