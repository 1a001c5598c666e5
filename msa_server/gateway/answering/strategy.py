"""Chooses how a bank is searched and answered from. Nothing after this asks whether its checkpoint is native."""

from typing import Protocol

from msa_core.rpc.services import Stream
from msa_server.gateway.answering.adapted import Adapted
from msa_server.gateway.answering.events import Event
from msa_server.gateway.answering.found import Found
from msa_server.gateway.answering.modes import Modes
from msa_server.gateway.answering.native import Native
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.view import Scope, View, Views
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.nodes.requests import Prompt
from msa_server.gateway.text.model import ServedModel


class Strategy(Protocol):
    """Lives for one request."""

    view: View

    def fitted(self, modes: Modes) -> Modes:
        """The modes as this strategy runs them. Raises if it can't."""

    def answer(self, question: Question, run: Run) -> Stream[Event]:
        """Retrieves, builds prompts and generates."""

    async def search(self, question: Question, count: int) -> Found:
        """The best `count` passages. A larger count only adds to the end."""

    def opening_prompt(self, question: Question) -> Prompt:
        """A prompt that begins as the first one of `answer` does, for warming caches."""


class Strategies:
    def __init__(self, directory: BankDirectory, views: Views, nodes: Dispatcher, model: ServedModel) -> None:
        self._directory = directory
        self._views = views
        self._nodes = nodes
        self._model = model

    async def open(self, scope: Scope, bank: Bank | None = None) -> Strategy:
        """On the visible version of `bank`, or else of the bank that the scope names."""
        bank = bank or await self._directory.bank(scope.bank)
        self._directory.require_served(bank)
        kind = Adapted if bank.settings.adapted else Native
        routing = kind.routing(scope.routing, self._model.checkpoint, bank.settings)
        return kind(await self._views.open(bank, scope, routing), self._nodes)
