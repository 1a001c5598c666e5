"""Text for a person's terminal."""

import contextlib
import logging
import re
import sys

from msa_core.telemetry import logs

_LEVELS = {"warning": logging.WARNING, "error": logging.ERROR}
# A document could otherwise move the cursor or retitle the window.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def safe(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def say(message: str) -> None:
    """Where the log is JSON, this becomes a line of it, whatever the log's level."""
    if logs.is_json():
        kind, _, rest = message.partition(": ")
        level, text = (_LEVELS[kind], rest) if kind in _LEVELS else (logging.INFO, message)
        logging.root.handle(logging.LogRecord(__name__, level, "", 0, text, None, None))
        return
    with contextlib.suppress(OSError):  # A log on a full disk mustn't stop a server.
        print(safe(message).replace("\n", " "), file=sys.stderr, flush=True)
