"""Where the shared tier keeps its values."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol


class Place(Protocol):
    """Bytes by name. It drops values as it sees fit, and its failures are OSErrors."""

    # How long a prompt waits for it.
    timeout_seconds: float

    async def get(self, names: Sequence[str]) -> Sequence[bytes | None]: ...
    async def put(self, name: str, value: bytes) -> None: ...
    async def delete(self, names: Collection[str]) -> None: ...
    async def delete_where(self, unwanted: Callable[[str], bool]) -> None: ...
    async def aclose(self) -> None: ...
