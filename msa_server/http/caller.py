"""/v1/caller: what a page needs to know before it offers anything. It costs a key's rate nothing."""

from dataclasses import dataclass

from fastapi import APIRouter

from msa_server.gateway.access.guard import Guard
from msa_server.gateway.app import Gateway
from msa_server.gateway.catalog.keys import EVERY_BANK
from msa_server.http.openai.names import ModelNames
from msa_server.messages import fields


@dataclass(frozen=True)
class Caller:
    """On a server without keys, `key` is empty and anybody has admin on every bank."""

    key: str
    grants: list[dict[str, str]]
    rate: float
    model: str
    default_bank: str
    ready: bool


def caller_routes(gateway: Gateway, guard: Guard, names: ModelNames) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["Banks"])

    @routes.get("/caller")
    async def caller() -> Caller:
        """The caller's own key, and the server's model, bank and readiness."""
        key = guard.identify()
        grants = list(map(fields, key.grants)) if key else [{"bank": EVERY_BANK, "scope": "admin"}]
        name, rate = (key.name, key.rate) if key else ("", 0)
        return Caller(name, grants, rate, names.listed[0], gateway.default_bank, gateway.ready)

    return routes
