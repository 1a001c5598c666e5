"""Why some background work is stuck, for `msa status` and for the callers that wait on it."""

import contextlib
import logging
import time
from collections.abc import Iterator

from msa_core.errors import MsaError, Unavailable, describe, trace

log = logging.getLogger(__name__)

# How long a caller waits for missing nodes before it hears of them.
_PATIENCE_SECONDS = 15.0


class Trouble:
    def __init__(self) -> None:
        self.error: MsaError | None = None
        self._since = 0.0

    def __str__(self) -> str:
        return str(self.error or "")

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Keeps the block's failure in place of raising it. A success clears it."""
        try:
            yield
        except Exception as error:
            if self.error is None:
                self._since = time.monotonic()
                if not isinstance(error, MsaError):
                    log.error("background work failed: %s", trace(error))
            self.error = error if isinstance(error, MsaError) else MsaError(describe(error))
        else:
            self.error = None

    def raise_if_lasting(self, waiting_since: float, consequence: str) -> None:
        waited = time.monotonic() - max(waiting_since, self._since)
        if self.error and (not isinstance(self.error, Unavailable) or waited > _PATIENCE_SECONDS):
            raise type(self.error)(f"{consequence}: {self.error}")
