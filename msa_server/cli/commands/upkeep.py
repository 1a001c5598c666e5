"""`msa compact` and `msa reindex`."""

from typing import Annotated

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_server.cli.options.flags import flag
from msa_server.cli.options.shared import Background, Json, Target
from msa_server.cli.output.formats import plural, print_json, size
from msa_server.cli.target import open_target, require_server
from msa_server.client import reindexing
from msa_server.messages import fields
from msa_server.terminal import say


async def compact(*, as_json: Json = False, target: Target) -> None:
    """Erase deleted documents from the catalog and the shards now. A server also does this by itself."""
    async with open_target(target) as gateway:
        outcome = await gateway.compact_bank(api.CompactBankRequest(name=target.bank))
    if as_json:
        print_json(fields(outcome))
    else:
        print(
            f"The bank {quoted(target.bank)} is compacted: {plural(outcome.segments, 'segment')}, {size(outcome.bytes)}"
        )


async def reindex(
    *,
    every: Annotated[bool, flag("Every bank, not only --bank.", "--all")] = False,
    cancel: Annotated[bool, flag("Abandon the reindexing that is under way.", "--cancel")] = False,
    background: Background = False,
    as_json: Json = False,
    target: Target,
) -> None:
    """Build a bank again from its stored text, and switch to it when it is done.

    It gets this model, and any of the settings for new banks that you give, such as another --encoder.
    """
    require_server(target, background)
    if every and cancel:
        raise InvalidArgument("--cancel takes one bank, so it can't go with --all")
    async with open_target(target, other_models=True) as gateway:
        stored = (await gateway.list_banks(api.ListBanksRequest())).banks
        names = [bank.name for bank in stored] if every else [target.bank]
        for name in names:
            settings = target.local.bank.settings()
            request = api.ReindexBankRequest(name=name, settings=settings, background=background, cancel=cancel)
            bank = await reindexing.reindex(gateway, request)
            if as_json:
                print_json(fields(bank))
            elif cancel or background:
                print(f"The bank {quoted(name)} {'stays as it is' if cancel else 'is being reindexed'}")
            else:
                print(summary(bank))
    if left := [bank.name for bank in stored if bank.needs_reindex and bank.name not in names and not cancel]:
        say(f"warning: another model encoded {', '.join(map(quoted, left))}; --all reindexes every bank")


def summary(bank: api.BankStatus) -> str:
    failed = f", of which {bank.failed_passages:,} couldn't be encoded" if bank.failed_passages else ""
    held = f"{plural(bank.documents, 'document')} in {plural(bank.passages, 'passage')}{failed}"
    return f"The bank {quoted(bank.name)} is reindexed: {held}"
