"""An error as a `google.rpc.Status`, which gRPC's libraries for all languages can read."""

import re

from google.protobuf.message import Message
from google.rpc import error_details_pb2 as details
from google.rpc.status_pb2 import Status

from msa_core.errors import Exhausted, MsaError, OverQuota

KEY = "grpc-status-details-bin"
_DOMAIN = "msa-server"


def status_of(error: MsaError, message: str, request_id: str) -> bytes:
    """`message` must be the one that the call ends with."""
    kind = "Internal" if type(error) is MsaError else type(error).__name__
    reason = re.sub(r"(?<!^)(?=[A-Z])", "_", kind).upper()
    parts: list[Message] = [
        details.ErrorInfo(reason=reason, domain=_DOMAIN),
        details.RequestInfo(request_id=request_id),
    ]
    if isinstance(error, OverQuota):
        parts.append(details.QuotaFailure(violations=[{"subject": "key", "description": message}]))
    elif isinstance(error, Exhausted):
        retry = details.RetryInfo()
        retry.retry_delay.FromMilliseconds(round(1000 * error.retry_seconds))
        parts.append(retry)
    status = Status(code=error.code.value[0], message=message)
    for part in parts:
        status.details.add().Pack(part)
    return bytes(status.SerializeToString())
