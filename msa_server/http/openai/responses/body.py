"""A request of the Responses API, as a chat."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from msa_server.http.failures import BadParameter, validated
from msa_server.http.openai.bodies import Memory, require_none_changes_the_answer
from msa_server.http.openai.chat_body import ChatBody, Effort, unsupported
from msa_server.http.openai.objects import Object, new_id
from msa_server.http.openai.store_bodies import Searching

_NEUTRAL: dict[str, tuple[object, ...]] = {
    "background": (False,),
    "truncation": ("disabled", "auto"),
    "context_management": ([],),
}
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")
# Items of an earlier output that the model isn't shown again.
_NOT_SHOWN = ("reasoning", "file_search_call")
_MOST_STORES = 8


class FileSearch(Searching):
    vector_store_ids: list[str] = Field(min_length=1, max_length=_MOST_STORES)


class Reasoning(BaseModel):
    effort: Effort | None = None


class TextOptions(BaseModel):
    format: Object = {"type": "text"}


class ResponseBody(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    input: str | list[Object] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = None
    stream_options: Object | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = Field(default=None, max_length=16)
    max_output_tokens: int | None = None
    max_tool_calls: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    tools: list[Object] | None = None
    tool_choice: Literal["none", "auto", "required"] | Object | None = None
    parallel_tool_calls: bool | None = None
    memory: Memory | bool | None = None

    def items(self) -> list[Object]:
        """The input, with a type and an id for each item, and messages' content as parts."""
        given = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        items = [{"type": "message", "id": new_id("msg_")} | item for item in given]
        for item in items:
            if item["type"] == "message" and isinstance(item.get("content"), str):
                is_reply = item.get("role") == "assistant"
                kind = {"type": "output_text", "annotations": []} if is_reply else {"type": "input_text"}
                item |= {"content": [kind | {"text": item["content"]}], "status": "completed"}
        return items

    def file_search(self) -> FileSearch | None:
        searches = [tool for tool in self.tools or () if tool.get("type") == "file_search"]
        if len(searches) > 1:
            raise BadParameter("tools", "'tools' has more than one file_search; give one, with all its stores")
        return validated(FileSearch, searches[0], "tools") if searches and self.tool_choice != "none" else None

    def chat(self, items: Sequence[Object]) -> ChatBody:
        """`items` are those of the whole conversation."""
        require_none_changes_the_answer(self.model_extra, _NEUTRAL)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        format = (self.text or TextOptions()).format
        is_scored = bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())
        chat = {
            **self.model_dump(include={"model", "temperature", "top_p", "top_logprobs", "parallel_tool_calls", "user"}),
            "messages": [*system, *_messages(items)],
            "memory": self.memory,
            "max_tokens": self.max_output_tokens,
            "logprobs": is_scored,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "response_format": _nested(format, "json_schema"),
            "tools": [_nested(tool, "function") for tool in self.tools or () if tool.get("type") != "file_search"],
            "tool_choice": self._tool_choice(),
        }
        return validated(ChatBody, chat)

    def _tool_choice(self) -> Any:
        choice = self.tool_choice
        if not isinstance(choice, dict):
            # A search always comes first, and that is a tool's call.
            return "auto" if choice == "required" and self.file_search() else choice
        if choice.get("type") == "allowed_tools":
            tools = [_nested(tool, "function") for tool in _objects(choice, "tools") if tool.get("type") == "function"]
            return {"allowed_tools": {"mode": choice.get("mode") if tools else "auto", "tools": tools}}
        return "none" if choice.get("type") == "file_search" else _nested(choice, "function")


def _nested(flat: Object, kind: str) -> Object:
    """A chat has the fields of a function, or of a schema, under a key of their own."""
    fields = {name: value for name, value in flat.items() if name != "type"}
    return {"type": kind, kind: fields} if flat.get("type") == kind else {"type": flat.get("type")}


def _messages(items: Sequence[Object]) -> list[Object]:
    messages: list[Object] = []
    for item in items:
        match item["type"]:
            case "message":
                messages.append({"role": item.get("role"), "content": _parts(item, "content")})
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                function = {name: item.get(name) for name in ("name", "arguments")}
                messages[-1].setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
            case "function_call_output":
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": _parts(item, "output")}
                )
            case kind if kind not in _NOT_SHOWN:
                raise unsupported("input", kind)
    return messages


def _parts(item: Object, name: str) -> Any:
    if isinstance(item.get(name), str):
        return item[name]
    return [part | {"type": "text"} if part.get("type") in _TEXT_PARTS else part for part in _objects(item, name)]


def _objects(holder: Object, name: str) -> list[Object]:
    value = holder.get(name)
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise BadParameter(name, f"{name!r} must be a list of objects")
    return value
