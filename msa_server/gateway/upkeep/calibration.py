"""Chooses the text that an adapted router is fitted on."""

from collections.abc import Sequence
from importlib.resources import files

from msa_core.proto import api, node
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.text.templates import Passage, Templates

SAMPLE_TOKENS = 48_000
# Below this a sample says too little about which words are common, and general prose is added.
_SMALL_TOKENS = 12_000
_PASSAGE_TOKENS = 2048


def fit_request(bank: Bank, sample: Sequence[Passage], templates: Templates) -> node.FitRouterRequest:
    passages = [templates.passage(passage.number, passage.titled)[:_PASSAGE_TOKENS] for passage in sample]
    if sum(map(len, passages)) < _SMALL_TOKENS:
        prose = files(__package__).joinpath("calibration.txt").read_text(encoding="utf-8")
        passages += [templates.passage(number, text) for number, text in enumerate(prose.strip().split("\n\n"))]
    return node.FitRouterRequest(
        passages=[api.TokenIds(ids=ids) for ids in passages],
        layers=bank.settings.router_layers,
        heads=bank.settings.router_heads,
        head_dim=bank.settings.router_head_dim,
    )
