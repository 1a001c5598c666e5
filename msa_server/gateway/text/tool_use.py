"""What a request lets the model call: as a grammar to write by, and as a reader of what was written."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msa_server.gateway.text.call_format import CallFormat
from msa_server.gateway.text.conversation import Tool
from msa_server.gateway.text.streaming import StopStrings
from msa_server.gateway.text.tokenizer import Control, Tokenizer

# Within JSON: what changes the depth, or hides what would.
_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


@dataclass(frozen=True)
class ToolUse:
    tools: Sequence[Tool]
    format: CallFormat
    required: bool
    single: bool
    tokenizer: Tokenizer

    @property
    def marker(self) -> Control | None:
        """The control token that opens a call. Without one, only a whole reply can be a call."""
        first = self.tokenizer.parse(self.format.opening)[0]
        return first if isinstance(first, Control) else None

    def rules(self, schemas: Sequence[str], otherwise: str | None) -> str:
        """In Lark, from `reply` down. `schemas` are the tools'. A reply that is no call is `otherwise`, or any text."""
        form = self.format
        more = "" if self.single or form.between is None else f"({self._literal(form.between)} call)*"
        named = [self._literal(tool.name + form.middle) for tool in self.tools]
        rules = [
            f"calls: {self._literal(form.opening)} call {more} {self._literal(form.closing)}",
            "call: " + " | ".join(f"{name} arguments_{index}" for index, name in enumerate(named)),
            *(f"arguments_{index}: {schema}" for index, schema in enumerate(schemas)),
        ]
        if self.required or otherwise:
            return "\n".join([f"reply: calls{'' if self.required else f' | {otherwise}'}", *rules])
        marker = self.marker
        avoided = f".*{_escaped(marker.text)}.*" if marker else rf"\s*{_escaped(form.opening)}.*"
        reply = "TEXT? calls?" if marker else "TEXT? | calls"
        return "\n".join([f"reply: {reply}", f"TEXT: /(?s:.+)/ & ~/(?s:{avoided})/", *rules])

    def _literal(self, trusted: str) -> str:
        pieces = self.tokenizer.parse(trusted)
        return " ".join(f"<[{each.id}]>" if isinstance(each, Control) else json.dumps(each) for each in pieces)


def _escaped(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


class CallPart(NamedTuple):
    """The first of a call has its name, and the others more of its arguments."""

    name: str = ""
    arguments: str = ""


class CallReader:
    """Splits one choice's text, as it comes, into what it says and what it calls. The grammar has held it to form."""

    def __init__(self, use: ToolUse) -> None:
        self._format = use.format
        self._is_call_only_at_start = use.marker is None
        self._opening = StopStrings([use.format.opening])
        self._read = self._text
        self._held = ""
        self._depth = 0
        self._is_quoted = False

    def feed(self, text: str) -> Iterator[str | CallPart]:
        self._held += text
        while self._held:
            before = self._read
            yield from filter(None, [self._read()])
            if self._read == before:
                return

    def flush(self) -> str:
        """Text that was held back, because it might have opened a call."""
        return self._opening.flush() + self._held if self._read == self._text else ""

    def _text(self) -> str | CallPart:
        opening = self._format.opening
        if self._is_call_only_at_start:
            if self._held.lstrip().startswith(opening):
                self._held, self._read = self._held.lstrip().removeprefix(opening), self._name
            elif not opening.startswith(self._held.lstrip()):
                self._read = self._rest
            return ""
        text = self._opening.feed(self._held)
        self._held = self._opening.beyond
        if self._opening.stopped:
            self._read = self._name
        return text

    def _rest(self) -> str | CallPart:
        text, self._held = self._held, ""
        return text

    def _name(self) -> str | CallPart:
        name, middle, rest = self._held.partition(self._format.middle)
        if not middle:
            return ""
        self._held, self._read = rest, self._arguments
        return CallPart(name)

    def _arguments(self) -> str | CallPart:
        end = len(self._held)
        for match in _STRUCTURE.finditer(self._held):
            if match[0] == "\\":  # What it escapes is yet to come.
                end = match.start()
            elif match[0] == '"':
                self._is_quoted = not self._is_quoted
            elif not self._is_quoted:
                self._depth += 1 if match[0] == "{" else -1
                if not self._depth:
                    end, self._read = match.end(), self._between
                    break
        arguments, self._held = self._held[:end], self._held[end:]
        return CallPart(arguments=arguments) if arguments else ""

    def _between(self) -> str | CallPart:
        if (between := self._format.between) and self._held.startswith(between):
            self._held, self._read = self._held.removeprefix(between), self._name
        return ""
