"""`msa adapt`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from msa_core.checkpoint.router_file import RouterHeader
from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_core.rpc.services import pieces
from msa_core.runtime.tasks import stream_of
from msa_server.cli import loading
from msa_server.cli.options.flags import flag
from msa_server.cli.options.shared import BankOptions, Json, Target, count
from msa_server.cli.output.binary import reading, writing
from msa_server.cli.output.formats import plural, print_json
from msa_server.cli.output.tables import print_table
from msa_server.cli.target import open_target
from msa_server.files.opening import STDIN
from msa_server.files.questions import read_questions
from msa_server.messages import fields
from msa_server.progress import watching
from msa_server.services import Api
from msa_server.terminal import say


async def adapt(
    *,
    paths: Annotated[list[Path] | None, typer.Argument(help="Documents to add first, as for `msa add`.")] = None,
    train: Annotated[bool, flag("Also train the router. The model itself doesn't change.", "--train")] = False,
    questions: Annotated[Path | None, flag('Train and measure on these: a file of {"question", "relevant"}.')] = None,
    max_layer: Annotated[int | None, count("The last layer to choose from. Default: a fifth of the depth.", 0)] = None,
    router: Annotated[Path | None, flag("Use this saved router instead.", metavar="FILE")] = None,
    save: Annotated[Path | None, flag("Save the bank's router afterwards.", metavar="FILE")] = None,
    force: Annotated[bool, flag("Let --save overwrite a file.", "--force")] = False,
    as_json: Json = False,
    target: Target,
) -> None:
    """Look for a better router for an ordinary checkpoint, and reindex the bank with it while it serves.

    It chooses the layers, unless --router-layers gives them. The best router on held-out questions is kept.
    """
    if router and (train or questions or max_layer is not None):
        raise InvalidArgument("--router is used as it is, so it can't go with --train, --questions or --max-layer")
    if save == STDIN:
        raise InvalidArgument("--save takes a file")
    options = target.local.bank
    corpora = loading.open_corpora(paths or [], target.local.files.reading())
    saved = _read(router) if router else b""
    request = api.AdaptBankRequest(
        name=target.bank,
        train=train or bool(questions),
        questions=_labelled(questions) if questions else (),
        layers=options.settings().router_layers,
        max_layer=max_layer,
    )
    with writing(save.expanduser(), force) if save else contextlib.nullcontext() as file:
        async with open_target(target) as gateway:
            if saved:
                await _import(gateway, saved, options)
            outcome = await loading.put(gateway, corpora, options) if corpora else api.PutDocumentsResponse()
            response = api.AdaptBankResponse(bank=await loading.bank_status(gateway, target.bank))
            if not saved and (response.bank.settings.router_heads or not response.bank.name or request.train):
                async with watching(gateway, target.bank):
                    response = await gateway.adapt_bank(request)
            if file:
                async for piece in gateway.export_router(api.ExportRouterRequest(name=target.bank)):
                    file.write(piece.data)
    if response.skipped_questions:
        say(f"warning: {plural(response.skipped_questions, 'question')} left out, for want of their documents or room")
    if as_json:
        print_json(fields(response.bank) | {key: value for key, value in fields(response).items() if key != "bank"})
    else:
        _show(response, compared=not saved)
    loading.require_complete(corpora, outcome)


def _read(path: Path) -> bytes:
    with reading(path.expanduser()) as file:
        data = file.read()
    RouterHeader.read(data)  # The gateway checks too, but only after a model has loaded.
    return data


def _labelled(path: Path) -> list[api.LabelledQuestion]:
    cases = read_questions(path)
    if not any(case.relevant for case in cases):
        raise InvalidArgument(f'no question in {path} has "relevant", the ids of the documents that it needs')
    return [api.LabelledQuestion(question=case.question, relevant=case.relevant) for case in cases]


async def _import(gateway: Api, data: bytes, options: BankOptions) -> None:
    requests = (api.ImportRouterRequest(name=options.bank, settings=options.settings(), data=p) for p in pieces(data))
    async with watching(gateway, options.bank):
        await gateway.import_router(stream_of(requests))


def _show(response: api.AdaptBankResponse, compared: bool) -> None:
    bank, settings = response.bank, response.bank.settings
    if response.trials:
        among = plural(response.ranked_passages, "passage")
        print(f"The router alone, on {plural(response.held_out_questions, 'held-out question')} among {among}:")
        depths = sorted(response.trials[0].recall)
        rows: list[tuple[object, ...]] = [
            (t.name, _listed(t), *(f"{v:.3f}" for v in (*(t.recall[k] for k in depths), t.mrr)), "kept" * t.kept)
            for t in response.trials
        ]
        print_table(("router", "layers", *(f"recall@{k}" for k in depths), "mrr", ""), rows)
    elif compared and settings.router_heads:
        say("note: the bank is too small to compare routers on, so it keeps the one it has")
    shape = f"{plural(settings.router_heads, 'head')} of {settings.router_head_dim}"
    router = f"the router {bank.router[:12]}, {shape}," if bank.router else "its native checkpoint's own router"
    layers = ", ".join(map(str, settings.router_layers))
    print(f"The bank {quoted(bank.name)} has {router} at layers {layers}, and {plural(bank.passages, 'passage')}")


def _listed(trial: api.RouterTrial) -> str:
    return ",".join(map(str, trial.layers))
