"""What an engine asks of whoever guesses tokens for it."""

from typing import Protocol

from msa_core.engine.request import Request


class Speculator(Protocol):
    # False if it can guess only once the last step's tokens are on the host.
    overlaps: bool

    def drafts(self, requests: list[Request]) -> list[list[int]]:
        """For each, guesses at the tokens after its last one, which may still be `pending`."""
        ...

    def observe(self, tokens: int, seconds: float) -> None:
        """How long a decode step of so many tokens took."""
        ...
