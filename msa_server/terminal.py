"""Text for a person's terminal."""

import contextlib
import re
import sys

# A document could otherwise move the cursor or retitle the window.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def safe(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # A log on a full disk mustn't stop a server.
        print(safe(message).replace("\n", " "), file=sys.stderr, flush=True)
