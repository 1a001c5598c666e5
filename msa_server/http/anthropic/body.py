"""A request of the Messages API, as a chat."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from msa_server.http.failures import validated
from msa_server.http.openai.bodies import Memory, require_none_changes_the_answer
from msa_server.http.openai.chat_body import ChatBody, unsupported
from msa_server.http.openai.objects import Object

# They tune Anthropic's own service.
_TUNING = (
    "cache_control",
    "context_management",
    "diagnostics",
    "inference_geo",
    "speed",
    "user_profile_id",
    "workspace_id",
)
_NOT_SHOWN = ("thinking", "redacted_thinking")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Source(BaseModel):
    type: str
    data: str = ""
    content: "str | list[Block]" = ""


class Block(BaseModel):
    type: str
    text: str = ""
    # Of a call.
    id: str = ""
    name: str = ""
    input: Object = {}
    # Of a call's result, or a search's.
    tool_use_id: str = ""
    content: "str | list[Block]" = ""
    is_error: bool | None = None
    # Of a document.
    source: Source | str | None = None


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]

    def chat_messages(self) -> Iterator[Object]:
        """Each result of a tool is a message of its own there."""
        blocks = [Block(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        for block in blocks:
            if block.type == "tool_result":
                text = "Error: " * bool(block.is_error) + _text_of(block.content)
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
        used = [block for block in blocks if block.type == "tool_use"]
        calls = [{"id": block.id, "function": {"name": block.name, "arguments": block.input}} for block in used]
        said = [block for block in blocks if block.type not in ("tool_use", "tool_result", *_NOT_SHOWN)]
        if said or calls:
            yield {"role": self.role, "content": _text_of(said), "tool_calls": calls}


class Tool(BaseModel):
    type: str | None = None
    name: str = ""
    description: str | None = None
    parameters: Object | None = Field(default=None, alias="input_schema")
    strict: bool | None = None


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(BaseModel):
    """Only a budget makes the model think."""

    budget_tokens: int | None = None


class OutputFormat(BaseModel):
    definition: Object = Field(alias="schema")


class OutputConfig(BaseModel):
    format: OutputFormat | None = None


class MessagesBody(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    messages: list[Message] = Field(min_length=1)
    system: str | list[Block] | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stream: bool | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    metadata: Object | None = None
    memory: Memory | bool | None = None

    def chat(self) -> ChatBody:
        unknown = {name: value for name, value in (self.model_extra or {}).items() if name not in _TUNING}
        require_none_changes_the_answer(unknown, {})
        system = [{"role": "system", "content": _text_of(self.system)}] if self.system else []
        messages = [each for message in self.messages for each in message.chat_messages()]
        last = messages[-1] if messages else {}
        choice = self.tool_choice or ToolChoice(type="auto")
        format = self.output_config and self.output_config.format
        chat = {
            **self.model_dump(include={"model", "max_tokens", "temperature", "top_p", "top_k"}),
            "messages": [*system, *messages],
            "continue_final_message": bool(
                last.get("role") == "assistant" and last["content"] and not last["tool_calls"]
            ),
            "stop": self.stop_sequences,
            "memory": self.memory,
            "user": (self.metadata or {}).get("user_id"),
            "thinking_budget": self.thinking and self.thinking.budget_tokens,
            "response_format": format and {"type": "json_schema", "json_schema": {"schema": format.definition}},
            "tools": list(map(_chat_tool, self.tools or ())),
            "tool_choice": _CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }
        return validated(ChatBody, chat)


def _chat_tool(tool: Tool) -> Object:
    """One with a type of its own would run on Anthropic's servers, or has a schema that only its models know."""
    return {"function": tool.model_dump()} if tool.type in (None, "custom") else {"type": tool.type}


def _text_of(content: str | list[Block]) -> str:
    return content if isinstance(content, str) else "\n".join(map(_text_in, content))


def _text_in(block: Block) -> str:
    if block.type == "text":
        return block.text
    if block.type == "search_result":
        return _text_of(block.content)
    if block.type == "document" and isinstance(block.source, Source) and block.source.type in ("text", "content"):
        return block.source.data or _text_of(block.source.content)
    raise unsupported("content", block.type)
