"""A conversation, and the tools that may be called in it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple


class Call(NamedTuple):
    id: str
    name: str
    # A JSON object.
    arguments: str


class Picture(NamedTuple):
    data: bytes
    # Upright, in pixels.
    width: int
    height: int
    # So many characters of its turn's text come before it.
    after: int = 0


class Turn(NamedTuple):
    # system, user, assistant or tool.
    role: str
    text: str
    calls: Sequence[Call] = ()
    # Of the call that a tool's turn answers.
    call_id: str = ""
    pictures: Sequence[Picture] = ()


class Tool(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False

    @property
    def definition(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}


@dataclass(frozen=True)
class Conversation:
    """All that surrounds the user's last turn."""

    system: str = ""
    history: Sequence[Turn] = ()
    later: Sequence[Turn] = ()
    # Those that the model is told of.
    tools: Sequence[Tool] = ()
    # The reply goes on from the last of `later`.
    continues: bool = False
    # Those of the user's last turn.
    pictures: Sequence[Picture] = ()

    @property
    def all_pictures(self) -> list[Picture]:
        """In the order of the prompt."""
        turns = (*self.history, Turn("user", "", pictures=self.pictures), *self.later)
        return [picture for turn in turns for picture in turn.pictures]

    def without_tools(self) -> "Conversation":
        """The same in plain turns, for a model that has no form for tools.

        A call is named only with its result, because a small model that sees itself make one makes it again.
        """
        calls = {call.id: call for turn in (*self.history, *self.later) for call in turn.calls}

        def plain(turn: Turn) -> Turn:
            if turn.role != "tool":
                return turn._replace(calls=())
            call = calls.get(turn.call_id)
            return Turn(
                "user", f"The function{f' {call.name}({call.arguments})' if call else ''} returned: {turn.text}"
            )

        listed = [json.dumps(tool.definition, ensure_ascii=False) for tool in self.tools]
        told = "\n".join(["Reply with a call of one of these functions, as JSON:", *listed]) if listed else ""
        history, later = ([plain(t) for t in turns if t.text or not t.calls] for turns in (self.history, self.later))
        if self.later and self.later[-1].role == "tool" and not self.tools:
            later[-1] = Turn("user", f"{later[-1].text}\n\nAnswer my question from this result.")
        system = "\n\n".join(filter(None, [self.system, told]))
        return replace(self, system=system, history=history, later=later, tools=())

    def flattened(self, question: str) -> str:
        """As plain text, for a model that knows one form of prompt. A lone question is itself."""
        told = self.without_tools()
        turns = [*told.history, Turn("user", question), *told.later]
        spoken = "\n".join(f"{turn.role.title()}: {turn.text}" for turn in turns) if len(turns) > 1 else question
        return f"{told.system}\n\n{spoken}" if told.system else spoken


ALONE = Conversation()
