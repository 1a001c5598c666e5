"""Keeps turns of conversations, each as a document of its own."""

import hashlib
import json
from collections.abc import Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_core.runtime.tasks import stream_of
from msa_server import limits
from msa_server.gateway.access.confinement import admit, confinement
from msa_server.gateway.api.documents import DocumentCalls
from msa_server.gateway.catalog import banks, reading
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.text.memories import OWNER, as_said
from msa_server.messages import seconds_in
from msa_server.metadata import plain, struct_of
from msa_server.services import DEFAULT_BANK

_SPEAKERS = {api.ROLE_UNSPECIFIED: "", api.ROLE_USER: "User", api.ROLE_ASSISTANT: "Assistant"}


class MemoryCalls:
    def __init__(self, catalog: Database, documents: DocumentCalls) -> None:
        self._catalog = catalog
        self._documents = documents

    async def remember(self, request: api.RememberRequest) -> api.RememberResponse:
        limits.require_between("the number of turns", len(request.turns), 1, limits.BATCH)
        memories = _memories(request.turns, request.user, request.keeping)
        await self._put(request.bank, memories, request.keeping, request.background)
        return api.RememberResponse(ids=[memory.id for memory in memories])

    def require_keepable(self, request: api.AskRequest) -> None:
        """So that a question isn't answered, and then refused."""
        if not request.user:
            raise InvalidArgument("`remember` needs a `user`, or every caller would recall the conversation")
        if request.remember.HasField("ttl_seconds"):
            limits.require_ttl(request.remember.ttl_seconds)
        [memory] = _memories([api.Turn(text=request.question)], request.user, request.remember)
        limits.require_document(memory)
        if within := confinement():
            admit(memory, within)

    async def keep_exchange(self, request: api.AskRequest, answer: api.Answer) -> list[str]:
        """A client sends earlier turns again and again, and those that are kept already keep their time."""

        def memories_of(turns: Sequence[api.Turn]) -> list[api.Document]:
            spoken = [turn for turn in turns if turn.role in _SPEAKERS and turn.text.strip()]
            return _memories(spoken, request.user, request.remember)

        earlier = memories_of(request.history)
        if bank := await self._catalog.read(banks.find, request.bank or DEFAULT_BANK):
            held = await self._catalog.read(reading.held_ids, bank, [memory.id for memory in earlier])
            earlier = [memory for memory in earlier if memory.id not in held]
        asked = api.Turn(role=api.ROLE_USER, text=request.question)
        memories = earlier + memories_of([asked, *request.later, api.Turn(role=api.ROLE_ASSISTANT, text=answer.text)])
        await self._put(request.bank, memories, request.remember, background=False)
        return [memory.id for memory in memories]

    async def _put(self, bank: str, memories: list[api.Document], keeping: api.Keeping, background: bool) -> None:
        ttl = keeping.ttl_seconds if keeping.HasField("ttl_seconds") else None
        request = api.PutDocumentsRequest(bank=bank, documents=memories, ttl_seconds=ttl, background=background)
        await self._documents.put_documents(stream_of([request]))


def _memories(turns: Sequence[api.Turn], user: str, keeping: api.Keeping) -> list[api.Document]:
    limits.require_short("the user", user, limits.USER_CHARACTERS)
    metadata = struct_of(plain(keeping.metadata) | {OWNER: user})
    now = Timestamp()
    now.GetCurrentTime()
    memories = []
    for turn in turns:
        if turn.role not in _SPEAKERS or not turn.text.strip():
            raise InvalidArgument("a memory is some text of the user's or the assistant's, or a note without a role")
        text = as_said(turn.text.strip(), turn.name, _SPEAKERS[turn.role])
        digest = hashlib.sha256(json.dumps([user, text, seconds_in(turn, "time"), plain(keeping.metadata)]).encode())
        time = turn.time if turn.HasField("time") else now
        memories.append(api.Document(id=f"memory-{digest.hexdigest()[:20]}", text=text, time=time, metadata=metadata))
    return memories
