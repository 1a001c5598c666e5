"""`msa plan`."""

import math
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

from msa_core.errors import InvalidArgument, NotFound
from msa_server.cli.options.amounts import bytes_in, count_in
from msa_server.cli.options.flags import flag
from msa_server.cli.options.shared import BankOptions, Json, count
from msa_server.cli.output.formats import plural, print_json, size
from msa_server.cli.output.tables import print_table
from msa_server.estimating import Estimate, Objectives, Requests, estimate, scaled_for
from msa_server.gateway.catalog.bank_settings import BankSettings
from msa_server.launcher.defaults import CUDA_MODEL
from msa_server.planning import PAPER_DOCUMENT_TOKENS, Demand, Machine, Role, find_architecture, plan_for
from msa_server.speeds import find_speeds
from msa_server.terminal import safe


def plan(
    *,
    tokens: Annotated[str, flag("The bank's size, such as 500k or 100M.", metavar="N")],
    model: Annotated[str, flag("A hub name or a folder. Only its config.json is read.")] = CUDA_MODEL,
    revision: Annotated[str | None, flag("The hub branch, tag or commit.")] = None,
    dtype: Annotated[str, flag("auto, float32, bfloat16 or float16.")] = "auto",
    device_memory: Annotated[str, flag("One accelerator's memory, or 0 for CPUs.", metavar="SIZE")] = "80GB",
    host_memory: Annotated[str, flag("The memory that one node may have.", metavar="SIZE")] = "128GB",
    replicas: Annotated[int, count("Replicas of each shard, and the fewest prefill and decode nodes.")] = 1,
    concurrency: Annotated[int, count("Requests that decode at once.")] = 32,
    request_tokens: Annotated[int, count("A request's prompt and answer together.")] = 4096,
    answer_tokens: Annotated[int | None, count("Of those, the answer's. Default: a sixteenth.")] = None,
    request_rate: Annotated[
        float | None, flag("Add nodes until it serves so many requests a second.", min=1e-6, max=1e6)
    ] = None,
    ttft: Annotated[
        float | None, flag("At that rate, nine in ten have their first token within this.", min=0.001, metavar="MS")
    ] = None,
    tpot: Annotated[float | None, flag("At that rate, the time per output token.", min=0.001, metavar="MS")] = None,
    speeds: Annotated[
        Path | None, flag("What `msa doctor` measured on another machine. Default: what it did here.", metavar="FILE")
    ] = None,
    documents: Annotated[str | None, flag("How many documents the bank has, such as 962k.", metavar="N")] = None,
    document_tokens: Annotated[
        int | None,
        count(f"Or their mean length. Default: {PAPER_DOCUMENT_TOKENS}, as in the MSA paper's largest bank."),
    ] = None,
    prefill_tp: Annotated[int | None, count("Devices that a prefill node spans. Default: the fewest that fit.")] = None,
    decode_tp: Annotated[int | None, count("The same for a decode node.")] = None,
    bank: BankOptions,
    as_json: Json = False,
) -> None:
    """Say how much memory and disk, and how many nodes, a model and a bank need, and how fast they would be."""
    bank_tokens = count_in(tokens, "--tokens")
    if not bank_tokens:
        raise InvalidArgument("--tokens must be 1 or more")
    bank_documents = _documents(bank_tokens, documents, document_tokens)
    demand = Demand(bank_tokens, bank_documents, replicas, concurrency, request_tokens, prefill_tp, decode_tp)
    device = bytes_in(device_memory, "--device-memory", bare=10**9)
    machine = Machine(device or None, bytes_in(host_memory, "--host-memory", bare=10**9))
    architecture = find_architecture(model, revision)
    settings = BankSettings.defaults(architecture).overridden_by(bank.settings(), architecture)
    result = plan_for(architecture, dtype, settings, demand, machine)
    answer_tokens = answer_tokens or max(1, request_tokens // 16)
    if answer_tokens > request_tokens:
        raise InvalidArgument("--answer-tokens must be within --request-tokens")
    measured = find_speeds(architecture, bool(device), speeds)
    requests = Requests(len(settings.stored_layers), max(1, request_tokens - answer_tokens), answer_tokens)
    if request_rate:
        if not measured:
            raise NotFound("a rate needs speeds: run `msa doctor` with this model on such a machine, or give --speeds")
        objectives = Objectives(request_rate, (ttft or math.inf) / 1000, (tpot or math.inf) / 1000)
        result = scaled_for(
            objectives, partial(plan_for, architecture, dtype, settings, machine=machine), demand, measured, requests
        )
    elif ttft or tpot:
        raise InvalidArgument("--ttft and --tpot hold at a rate, so they need --request-rate")
    expected = estimate(result, measured, requests, request_rate) if measured else None
    if as_json:
        print_json(asdict(result) | {"estimate": expected and asdict(expected)})
        return

    counts = f"{plural(result.tokens, 'token')} in {plural(result.documents, 'document')}"
    print(f"{safe(model)} in {result.dtype}, with {counts} and {plural(result.chunks, 'chunk')}\n")
    parts = {
        "routing keys": result.routing_key_bytes,
        "pooled K/V": result.pooled_kv_bytes,
        "in all": result.bank_bytes,
    }
    print_table(("bank", "size"), [(name, size(amount)) for name, amount in parts.items()])
    print()
    print_table(("role", "nodes", "device memory each", "host memory each", "disk each"), list(map(_row, result.roles)))
    _, prefill, decode, _ = result.roles
    layout = f"--memory {result.shards} --replicas {result.replicas} --prefill {prefill.nodes} --decode {decode.nodes}"
    layout += "".join(f" --{role.role}-tp {role.tp}" for role in (prefill, decode) if role.tp > 1)
    print(f"\nThat is {layout}." + ("" if request_rate else " It is what fits; more nodes are faster."))
    print(
        _in_words(expected) if expected else "For its speed, first run `msa doctor` with this model on such a machine."
    )


def _in_words(expected: Estimate) -> str:
    seconds = expected.encode_seconds
    time = f"{seconds / 3600:,.1f} hours" if seconds >= 5400 else f"{seconds / 60:.1f} minutes"
    slowest = min(expected.by_role, key=expected.by_role.__getitem__)
    return (
        f"At the speeds measured on {safe(expected.device)}, encoding takes about {time}, and it serves about "
        f"{float(f'{expected.requests_per_second:.2g}'):,g} requests a second. The {slowest} nodes set that limit."
    ) + (
        f" At the given rate, nine in ten first tokens come within about {1000 * expected.ttft_seconds:,.0f} ms, "
        f"and each further one takes about {1000 * expected.tpot_seconds:,.1f} ms."
        if expected.ttft_seconds and expected.tpot_seconds
        else ""
    )


def _documents(tokens: int, given: str | None, mean_tokens: int | None) -> int:
    if given is None:
        return max(1, round(tokens / (mean_tokens or PAPER_DOCUMENT_TOKENS)))
    if mean_tokens:
        raise InvalidArgument("give either --documents or --document-tokens")
    documents = count_in(given, "--documents")
    if not 1 <= documents <= tokens:
        raise InvalidArgument("--documents must be between 1 and --tokens")
    return documents


def _row(role: Role) -> tuple[str, int, str, str, str]:
    device = size(role.device_bytes) if role.device_bytes else ""
    devices = f"{role.tp} x {device}" if role.tp > 1 else device
    return role.role, role.nodes, devices, size(role.host_bytes), size(role.disk_bytes)
