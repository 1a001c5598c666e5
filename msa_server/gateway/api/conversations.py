"""Reads a request's conversation and tools into checked values."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from msa_core.errors import InvalidArgument, quoted
from msa_core.images import size_of
from msa_core.proto import api
from msa_server import limits
from msa_server.gateway.text.call_format import PLAIN
from msa_server.gateway.text.conversation import Call, Conversation, Picture, Tool, Turn
from msa_server.gateway.text.model import ServedModel
from msa_server.gateway.text.tool_use import ToolUse
from msa_server.metadata import json_object

_ROLES = {api.ROLE_USER: "user", api.ROLE_ASSISTANT: "assistant", api.ROLE_SYSTEM: "system", api.ROLE_TOOL: "tool"}
_TOOL_NAME = re.compile(limits.TOOL_NAME_PATTERN)
_NO_FORMAT = "the model has no format for tool calls, so it answers without them; it makes a call that is required"


class Offer(NamedTuple):
    """What becomes of the tools that a request offers."""

    use: ToolUse | None = None
    notices: Sequence[str] = ()


def read_offer(message: api.Tools, model: ServedModel, by_template: bool = True) -> Offer:
    """A native checkpoint's questions aren't framed `by_template`."""
    limits.require_between("the number of tools", len(message.tools), int(message.required), limits.TOOLS)
    limits.require_between("the bytes of the tools", message.ByteSize(), 0, limits.TOOLS_BYTES)
    if not message.tools:
        return Offer()
    tools = list(map(_read_tool, message.tools))
    if len({tool.name for tool in tools}) < len(tools):
        raise InvalidArgument("two tools have the same name")
    own_format = model.templates.chat.call_format if by_template else None
    if not own_format and not message.required:
        return Offer(notices=[_NO_FORMAT])
    return Offer(ToolUse(tools, own_format or PLAIN, message.required, message.single, model.tokenizer))


def read_conversation(chat: api.AskRequest | api.Chat, model: ServedModel, offer: Offer) -> Conversation:
    images = [*chat.images, *(image for turn in (*chat.history, *chat.later) for image in turn.images)]
    if images and not model.tokenizer.vision:
        raise InvalidArgument("the model takes no images; those of SmolVLM's family do")
    limits.require_between("the number of images", len(images), 0, limits.IMAGES)
    limits.require_between("the bytes of all images", sum(len(image.data) for image in images), 0, limits.IMAGES_BYTES)
    history, later = (tuple(map(_read_turn, turns)) for turns in (chat.history, chat.later))
    pictures = _read_pictures(chat.images, chat.message if isinstance(chat, api.Chat) else chat.question)
    return Conversation(chat.system, history, later, offer.use.tools if offer.use else (), chat.continue_last, pictures)


def _read_pictures(images: Sequence[api.Image], text: str, opening: int = 0) -> tuple[Picture, ...]:
    """The turn will have so many `opening` characters before its `text`."""
    places = [image.after_characters for image in images]
    if places != sorted(places) or max(places, default=0) > len(text):
        raise InvalidArgument("the images of a turn must stand in order, and within its text")
    return tuple(Picture(image.data, *size_of(image.data), opening + image.after_characters) for image in images)


def _read_tool(tool: api.Tool) -> Tool:
    _require_tool_name(tool.name)
    parameters = json_object(tool.parameters or "{}", f"the parameters of {quoted(tool.name)}")
    return Tool(tool.name, tool.description, parameters, tool.strict)


def _read_turn(turn: api.Turn) -> Turn:
    if turn.role not in _ROLES:
        raise InvalidArgument("each earlier turn needs a role: user, assistant, system or tool")
    if turn.calls and turn.role != api.ROLE_ASSISTANT:
        raise InvalidArgument("only the assistant's turns can have tool calls")
    if turn.images and turn.role != api.ROLE_USER:
        raise InvalidArgument("only the user's turns can have images")
    for call in turn.calls:
        _require_tool_name(call.name)
    calls = tuple(Call(call.id, call.name, call.arguments or "{}") for call in turn.calls)
    text = f"{turn.name}: {turn.text}" if turn.name and turn.text else turn.text
    pictures = _read_pictures(turn.images, turn.text, len(text) - len(turn.text))
    return Turn(_ROLES[turn.role], text, calls, turn.call_id, pictures)


def _require_tool_name(name: str) -> None:
    if not _TOOL_NAME.fullmatch(name):
        raise InvalidArgument(f"{quoted(name)} can't name a tool: use up to 128 letters, digits, '.', '_' and '-'")
