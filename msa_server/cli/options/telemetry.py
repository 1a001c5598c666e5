"""The flags for metrics, traces and logs."""

import logging
import socket
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from msa_core.rpc.server import listen
from msa_core.telemetry import logs, tracing
from msa_server.cli.options.flags import flag
from msa_server.terminal import say


class LogFormat(StrEnum):
    text = "text"
    json = "json"


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


@dataclass(frozen=True)
class Telemetry:
    metrics_port: Annotated[int | None, flag("A plain HTTP port for /metrics, /live and /ready.")] = None
    otlp_endpoint: Annotated[str, flag("Send traces to this OTLP/HTTP collector.", metavar="URL")] = ""
    log_format: Annotated[LogFormat, flag("json gives an object a line.")] = LogFormat.text
    log_level: Annotated[LogLevel, flag("info adds a line for each call of the API.")] = LogLevel.warning

    def start(self, role: str) -> None:
        logs.configure(role, self.log_format is LogFormat.json, logging.getLevelNamesMapping()[self.log_level.upper()])
        if self.otlp_endpoint:
            tracing.export_to(self.otlp_endpoint, role)

    def listen(self, host: str) -> socket.socket | None:
        if self.metrics_port is None:
            return None
        listener = listen(host, self.metrics_port)
        say(f"Serving metrics on port {listener.getsockname()[1]}")
        return listener

    def for_nodes(self) -> tuple[str, ...]:
        """For those that `msa serve` starts. Their metrics come through the gateway."""
        return (
            f"--log-format={self.log_format}",
            f"--log-level={self.log_level}",
            f"--otlp-endpoint={self.otlp_endpoint}",
        )
