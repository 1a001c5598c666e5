"""`msa model …`: changing a server's model while it serves."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Protocol

import typer

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_server.cli.options.flags import flag
from msa_server.cli.options.security import Credentials
from msa_server.cli.options.shared import Json
from msa_server.cli.output.formats import print_json
from msa_server.cli.output.tables import print_models
from msa_server.messages import fields
from msa_server.services import DEFAULT_ADDRESS, Api
from msa_server.terminal import say


class _Reply(Protocol):
    @property
    def models(self) -> api.Models: ...


@dataclass(frozen=True)
class Server:
    credentials: Credentials
    server: Annotated[str, flag("A running gateway.", metavar="HOST:PORT")] = DEFAULT_ADDRESS
    as_json: Json = False

    async def show(self, call: Callable[[Api], Awaitable[_Reply]]) -> None:
        """Makes the call, and prints how the models then stand."""
        async with self.credentials.connect(self.server) as gateway:
            models = (await call(gateway)).models
        if self.as_json:
            print_json(fields(models))
        else:
            print_models(models)


async def ls(*, server: Server) -> None:
    """Show the models, where traffic goes, and which banks are ready."""
    await server.show(lambda gateway: gateway.get_models(api.GetModelsRequest()))


async def add(
    *,
    name: Annotated[str, typer.Argument(help="A hub name, or a folder that every gateway has.")],
    revision: Annotated[str, flag("The hub branch, tag or commit.")] = "",
    nodes: Annotated[str, flag("Its prefill and decode nodes, unless the gateways find them or start them.")] = "",
    background: Annotated[bool, flag("Return at once, and not when every bank is ready.", "--background")] = False,
    server: Server,
) -> None:
    """Run another model beside the current one. It encodes every bank and follows writes, and gets no traffic yet."""
    folder = Path(name).expanduser()
    model = str(folder.resolve()) if name and folder.is_dir() else name
    addresses = nodes.replace(",", " ").split()
    request = api.AddModelRequest(model=model, revision=revision, nodes=addresses, background=background)
    if not background:
        say("Loading it and encoding every bank. `msa model ls` shows how far that is, and it goes on without this.")
    await server.show(lambda gateway: gateway.add_model(request))


async def shift(
    *,
    share: Annotated[str, typer.Argument(help="Of the traffic, for the next model, such as 10% or 0.1.")] = "100%",
    bank: Annotated[list[str] | None, flag("Only of this bank. May be repeated.", metavar="NAME")] = None,
    server: Server,
) -> None:
    """Move traffic to the next model. Without --bank, the share is that of every bank."""
    try:
        fraction = float(share.removesuffix("%")) / (100 if share.endswith("%") else 1)
    except ValueError:
        raise InvalidArgument(f"a share is such as 10% or 0.1, not {quoted(share)}") from None
    await server.show(lambda gateway: gateway.shift_traffic(api.ShiftTrafficRequest(share=fraction, banks=bank)))


async def rollback(*, server: Server) -> None:
    """Send all traffic back to the current model, at once. The next one goes on following writes."""
    await server.show(lambda gateway: gateway.shift_traffic(api.ShiftTrafficRequest(share=0)))


async def retire(*, server: Server) -> None:
    """Hand every bank to the next model for good. Afterwards the old model's nodes may be stopped."""
    await server.show(lambda gateway: gateway.retire_model(api.RetireModelRequest()))


async def cancel(*, server: Server) -> None:
    """Give up the next model, and erase what it encoded. Afterwards its nodes may be stopped."""
    await server.show(lambda gateway: gateway.cancel_model(api.CancelModelRequest()))
