"""What differs between SQLite and PostgreSQL: connecting, how transactions begin, and how they fail."""

from typing import Protocol

from sqlalchemy import Connection, Engine, exc

from msa_core.errors import MsaError

# The scope of a write that no other may overlap.
EVERYTHING = "*"
READERS = 8
WAIT_SECONDS = 60
URL_FORMS = "a catalog's URL is postgresql://USER:PASSWORD@HOST:PORT/DATABASE, or sqlite:///FILE"


class Dialect(Protocol):
    # For messages: it holds no password.
    name: str
    engine: Engine
    # How many can write at once.
    writers: int

    def begin(self, db: Connection, scope: str | None) -> None:
        """A reader has no scope, and sees one state throughout. A writer has its scope to itself, as it now is."""
        ...

    def kind_of(self, error: exc.DBAPIError) -> type[MsaError]:
        """How a caller is told of it."""
        ...

    def lack_of_space(self) -> str:
        """Empty unless its disk is ours to see, and is full."""
        ...

    def erase_deleted(self) -> bool:
        """Overwrites what deleted rows left in the files, where that is ours to do. False if a reader is in the way."""
        ...

    def is_silent(self) -> bool:
        """True if a new connection gets no answer, not even a refusal: the server is frozen or cut off."""
        ...

    def hang_up(self) -> None:
        """Breaks every connection, so that the threads that wait on them return."""
        ...

    def hang_up_on_silent(self) -> None:
        """Called every second or so, it breaks a connection that stays silent though the server answers others."""
        ...
