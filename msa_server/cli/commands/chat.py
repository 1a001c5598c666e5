"""`msa chat`."""

import contextlib
import sys
import uuid
from dataclasses import replace
from typing import Annotated

from msa_core.errors import MsaError, describe
from msa_core.proto import api
from msa_server.cli.options.asking import AskOptions
from msa_server.cli.options.shared import Target, count
from msa_server.cli.output.answers import stream_answer
from msa_server.cli.target import open_target, or_default_server
from msa_server.client import loop
from msa_server.client.options import fitting
from msa_server.services import Api
from msa_server.terminal import say

_HELP = "Ask a question. /clear forgets the conversation, /explain shows or hides routing, and /quit or Ctrl-D ends."


def chat(
    *,
    remember: Annotated[int, count("How many earlier exchanges each question is sent with.", 0)] = 8,
    options: AskOptions,
    target: Target,
) -> None:
    """Talk with a bank. With no flags, on the server on this machine's default port."""
    # The gateway runs on another thread, so that this one can wait for the keyboard and take Ctrl-C.
    stack = contextlib.AsyncExitStack()
    try:
        gateway = loop.run(stack.enter_async_context(open_target(or_default_server(target))))
        loop.run(gateway.list_banks(api.ListBanksRequest()))  # Fails now if it would fail every question.
        _converse(gateway, target.bank, replace(options, session=options.session or uuid.uuid4().hex), remember)
    finally:
        loop.run(stack.aclose())


def _converse(gateway: Api, bank: str, options: AskOptions, remember: int) -> None:
    """Typed at a terminal, a question may fail or be stopped, and the talk goes on. From a pipe, that ends it."""
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  It gives `input` editing and a history.
        say(_HELP)
    turns = list(options.turn or ())
    while (line := _read(interactive)) not in ("/quit", "/exit"):
        if line == "/clear":
            turns.clear()
        elif line == "/explain":
            options = replace(options, explain=not options.explain)
        elif line.startswith("/") and line[1:].isalpha():
            say(_HELP)
        elif line:
            try:
                with fitting("the question"):
                    request = replace(options, turn=turns[-2 * remember :] if remember else []).request(line, bank)
                turns += [line, loop.run(stream_answer(gateway, request)).text]
            except (MsaError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                say(f"error: {describe(error)}" if isinstance(error, MsaError) else " (stopped)")
            print(flush=True)


def _read(interactive: bool) -> str:
    try:
        return input("> " if interactive else "").strip()
    except EOFError:
        print(end="\n" * interactive)
        return "/quit"
