"""Frames a conversation by a checkpoint's chat template, which never sees what callers wrote.

Their texts go through it as placeholders, so none can become a control token or pass for another message.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from msa_core.errors import InvalidArgument
from msa_server.gateway.text.call_format import PLAIN, PROBE_CALLS, PROBE_TOOL, CallFormat, format_shown_by
from msa_server.gateway.text.conversation import ALONE, Call, Conversation, Turn
from msa_server.gateway.text.pictures import PictureTokens, split_at
from msa_server.gateway.text.tokenizer import Piece, Tokenizer, spelled

_MARK = "\ue000"
# Stands for a picture in a message's content, where callers' texts are only placeholders.
_PICTURE = f"{_MARK}picture{_MARK}"
_PLACEHOLDER = re.compile(f"{_MARK}([0-9]+){_MARK}")

Frame = tuple[list[Piece], list[Piece]]


class _Unfit(InvalidArgument):
    """The template can't take a conversation in this form."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Set if the model sees.
        self.pictures = PictureTokens(tokenizer, tokenizer.vision) if tokenizer.vision else None

    def chat(self, text: str, conversation: Conversation, thinking: bool) -> list[Piece]:
        """The whole prompt, with the last turn's pictures each at its place in the text."""
        within = [picture for picture in conversation.pictures if picture.after]
        opening = [picture for picture in conversation.pictures if not picture.after]
        pieces, after = self.frame(replace(conversation, pictures=opening), thinking)
        *texts, last = split_at(text, within)
        for said, picture in zip(texts, within, strict=True):
            assert self.pictures
            pieces += [said, *self.pictures.pieces(picture)]
        return [*pieces, last, *after]

    def located(self, token_ids: Sequence[int], conversation: Conversation) -> dict[int, bytes]:
        """The files of its pictures, by where each begins in the prompt."""
        pictures = conversation.all_pictures
        return self.pictures.located(token_ids, pictures) if self.pictures and pictures else {}

    def frame(self, conversation: Conversation = ALONE, thinking: bool = False) -> Frame:
        """What goes before the user's last turn, its pictures included, and after it up to the assistant's reply."""
        if not self._tokenizer.has_template:
            return self._bare_frame(conversation)
        try:
            return self._frame(conversation, thinking, self.call_format if _has_tools(conversation) else None)
        except _Unfit:
            return self._frame(conversation, thinking, None, alternating=True)

    @cached_property
    def call_format(self) -> CallFormat | None:
        """How the model writes a tool call, as its template shows. None if that knows no tools."""
        offering = Conversation(tools=[PROBE_TOOL])
        try:
            prompt = self._rendered(offering)
        except _Unfit:
            return None
        if PROBE_TOOL.name not in prompt:
            return None
        replies = []
        for count in (1, 2):
            try:
                whole = self._rendered(Conversation(tools=offering.tools, later=[_calling(PROBE_CALLS[:count])]))
            except _Unfit:
                break
            replies.append(self._reply_in(whole, prompt))
        return format_shown_by(prompt, replies)

    def _rendered(self, conversation: Conversation) -> str:
        before, after = self._frame(conversation, thinking=False, format=PLAIN)
        return spelled([*before, *after])

    def _reply_in(self, whole: str, prompt: str) -> str:
        """The assistant's turn that follows `prompt`, up to the token that ends it."""
        shared = next((at for at, pair in enumerate(zip(whole, prompt, strict=False)) if pair[0] != pair[1]), None)
        reply = whole[len(prompt) if shared is None else shared :]
        return min((reply.partition(end)[0] for end in self._tokenizer.endings), key=len, default=reply)

    def _frame(
        self, conversation: Conversation, thinking: bool, format: CallFormat | None, alternating: bool = False
    ) -> Frame:
        """Without a `format`, tools are told of in words. `alternating` leaves only two roles, in turn."""
        texts = _Texts(self._tokenizer)
        told = conversation if format else conversation.without_tools()
        earlier = [*([Turn("system", told.system)] if told.system else []), *told.history]
        question = texts.message("")
        messages = [
            *(texts.turn(turn, format) for turn in earlier),
            {"role": "user", "content": _PICTURE * len(told.pictures) + question},
            *(texts.turn(turn, format) for turn in told.later),
        ]
        tools = [{"type": "function", "function": texts.shielded(tool.definition)} for tool in told.tools]
        shown = _alternating(messages) if alternating else messages
        try:
            rendered = self._tokenizer.render(list(map(_in_parts, shown)) if self.pictures else shown, tools, thinking)
        except (TemplateError, TypeError) as error:
            raise _Unfit(f"the checkpoint's chat template refuses this conversation: {error}") from None
        if any(rendered.count(message) != 1 for message in texts.messages):
            raise _Unfit("the checkpoint's chat template drops or repeats a message of this conversation")
        if conversation.continues:
            begun = messages[-1]["content"]
            rendered = rendered[: rendered.index(begun) + len(begun)]
        before, after = map(texts.pieces, rendered.split(question))
        if not self.pictures:
            return before, after
        later = [picture for turn in told.later for picture in turn.pictures]
        earlier_pictures = replace(told, later=()).all_pictures
        return self.pictures.expanded(before, earlier_pictures), self.pictures.expanded(after, later)

    def _bare_frame(self, conversation: Conversation) -> Frame:
        told = conversation.without_tools()
        earlier = [*([Turn("system", told.system)] if told.system else []), *told.history]
        said = "".join(f"{turn.role.title()}: {turn.text}\n" for turn in earlier)
        later = "".join(f"\n{turn.role.title()}: {turn.text}" for turn in told.later)
        before = [*self._tokenizer.opening, *([f"{said}User: "] if said else [])]
        return before, [later if conversation.continues else f"{later}\nAnswer:"]


class _Texts:
    """Callers' texts, each behind its placeholder."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # The placeholders that must each come out once.
        self.messages: list[str] = []
        self._tokenizer = tokenizer
        self._texts: list[str] = []

    def message(self, text: str) -> str:
        self.messages.append(self._placeholder(text))
        return self.messages[-1]

    def turn(self, turn: Turn, format: CallFormat | None) -> dict[str, Any]:
        if turn.role == "tool":
            return {"role": "tool", "content": self.message(turn.text), "tool_call_id": self.shielded(turn.call_id)}
        if turn.pictures:
            parts = [self.message(text) if text else "" for text in split_at(turn.text, turn.pictures)]
            return {"role": turn.role, "content": _PICTURE.join(parts)}
        if not format or not turn.calls:
            return {"role": turn.role, "content": self.message(turn.text)}
        said = self.message(turn.text) if turn.text else ""
        if not format.is_rendered:
            calls = [call._replace(arguments=self.shielded(call.arguments)) for call in turn.calls]
            return {"role": turn.role, "content": said + format.written(calls)}
        return {"role": turn.role, "content": said, "tool_calls": self.shielded(list(map(_described, turn.calls)))}

    def shielded(self, value: Any) -> Any:
        """For what a template must look into. Only the spellings of control tokens are hidden from it."""
        if isinstance(value, dict):
            return {self.shielded(key): self.shielded(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.shielded, value))
        if not isinstance(value, str):
            return value
        return "".join(
            piece.replace(_MARK, "\ufffd") if isinstance(piece, str) else self._placeholder(piece.text)
            for piece in self._tokenizer.parse(value)
        )

    def pieces(self, rendered: str) -> list[Piece]:
        pieces: list[Piece] = []
        for index, part in enumerate(_PLACEHOLDER.split(rendered)):
            pieces += [self._texts[int(part)]] if index % 2 else self._tokenizer.parse(part)
        return pieces

    def _placeholder(self, text: str) -> str:
        self._texts.append(text)
        return f"{_MARK}{len(self._texts) - 1}{_MARK}"


def _has_tools(conversation: Conversation) -> bool:
    turns = (*conversation.history, *conversation.later)
    return bool(conversation.tools) or any(turn.calls or turn.role == "tool" for turn in turns)


def _calling(calls: Sequence[Call]) -> Turn:
    return Turn("assistant", "", calls)


def _described(call: Call) -> dict[str, Any]:
    """As templates take it. Arguments that were cut short stay text."""
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError):
        arguments = call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    """As the template of a model that sees takes a message."""
    parts = filter(None, re.split(f"({_PICTURE})", message["content"]))
    return message | {"content": [{"type": "image"} if p == _PICTURE else {"type": "text", "text": p} for p in parts]}


def _alternating(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    runs = groupby(messages, lambda message: "assistant" if message["role"] == "assistant" else "user")
    return [{"role": role, "content": "\n\n".join(message["content"] for message in run)} for role, run in runs]
