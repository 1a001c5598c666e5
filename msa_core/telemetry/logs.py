"""A process's log on standard error: lines for people, or JSON for machines. Either has the request id."""

import json
import logging
from datetime import UTC, datetime

from msa_core.errors import trace
from msa_core.telemetry.tracing import request_id, trace_id

_OURS = ("msa_core", "msa_server", "memory_node", "prefill_node", "decode_node")


class _Formatter(logging.Formatter):
    """A record may have `fields`, given as `extra`."""

    def __init__(self, role: str, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        level, message = record.levelname.lower(), record.getMessage()
        if record.exc_info and record.exc_info[1]:
            message += f": {trace(record.exc_info[1])}"
        fields = getattr(record, "fields", {}) | ({"request_id": id} if (id := request_id()) else {})
        if id != trace_id():
            fields["trace_id"] = trace_id()
        if not self.as_json:
            # A file's name may hold anything, and mustn't pass for another line or move the cursor.
            line = f"{level}: {message}" + "".join(f" {name}={value}" for name, value in fields.items())
            return "".join(c if c.isprintable() else "\n  " if c == "\n" else repr(c)[1:-1] for c in line)
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps({"time": time, "level": level, "role": self._role, "message": message} | fields)


def configure(role: str = "", as_json: bool = False, level: int = logging.WARNING) -> None:
    """Libraries stay at warnings: below that they log queries and addresses."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(role, as_json))
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.captureWarnings(as_json)
    for name in _OURS:
        logging.getLogger(name).setLevel(level)


def is_json() -> bool:
    return any(getattr(handler.formatter, "as_json", False) for handler in logging.root.handlers)
