"""Whether the host can feed a GPU. It uses no device, so its figure is real on any machine."""

from benchmarks.device.workload import Figures, Workload
from benchmarks.host import host_tokens_per_second


def measure(workload: Workload) -> Figures:
    return {"host_tokens_per_second": host_tokens_per_second()}
