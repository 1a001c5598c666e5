"""A chat's request, with its messages and tools, as ours."""

import base64
import json
from itertools import takewhile
from typing import Any, Literal

from pydantic import BaseModel, Field, StrictBool

from msa_core.errors import quoted
from msa_core.proto import api
from msa_server.client.options import AskOptions, fitting
from msa_server.http.failures import BadParameter
from msa_server.http.openai.bodies import Body, Exact, Memory
from msa_server.http.openai.sources import without_sources

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_THINKING_BUDGETS = {"minimal": 64, "low": 256, "medium": 1024, "high": 4096, "xhigh": 8192, "max": 16384}
_ROLES = {
    **dict.fromkeys(("system", "developer"), api.ROLE_SYSTEM),
    **dict.fromkeys(("tool", "function"), api.ROLE_TOOL),
    "user": api.ROLE_USER,
    "assistant": api.ROLE_ASSISTANT,
}


def unsupported(place: str, kind: object) -> BadParameter:
    return BadParameter(place, f"{quoted(place)} has the type {quoted(str(kind))}, which isn't supported")


class ImageUrl(BaseModel):
    url: str


class Part(BaseModel):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: ImageUrl | str | None = None

    def image(self, place: str) -> bytes:
        url = self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url or ""
        kind, _, encoded = url.partition(",")
        if not (kind.lower().startswith("data:") and kind.lower().endswith(";base64")):
            raise BadParameter(place, f"{quoted(place)} needs an image_url that is a base64 data URL; none is fetched")
        try:
            return base64.b64decode(encoded + "==")  # Some clients leave out the padding.
        except ValueError:
            raise BadParameter(place, f"the image_url of {quoted(place)} isn't valid base64") from None


class Invocation(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(BaseModel):
    id: str = ""
    type: str = "function"
    function: Invocation | None = None


class Message(BaseModel):
    """Any other key is the client's own, or a part of a reply that the model isn't shown again."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Invocation | None = None
    tool_call_id: str | None = None

    def turn(self, place: str) -> api.Turn:
        text, images = self._content(place)
        turn = api.Turn(role=_ROLES[self.role], text=text, images=images, call_id=self.tool_call_id)
        if turn.role in (api.ROLE_USER, api.ROLE_ASSISTANT):
            turn.name = self.name or ""
        for call in self.tool_calls or [ToolCall(function=self.function_call)] * bool(self.function_call):
            if not call.function:
                raise unsupported(f"{place}.tool_calls", call.type)
            given = call.function.arguments
            turn.calls.add(
                id=call.id, name=call.function.name, arguments=given if isinstance(given, str) else _json(given)
            )
        return turn

    def _content(self, place: str) -> tuple[str, list[api.Image]]:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise BadParameter(f"{place}.content", f"'{place}.content' is required")
        parts = self.content if isinstance(self.content, list) else [Part(type="text", text=self.content or "")]
        text = ""
        images = []
        for index, part in enumerate(parts):
            if part.type == "image_url":
                images.append(api.Image(data=part.image(f"{place}.content.{index}"), after_characters=len(text)))
            elif part.type in ("text", "refusal"):
                follows_text = index > 0 and parts[index - 1].type != "image_url"
                text += "\n" * follows_text + (part.text or part.refusal)
            else:
                raise unsupported(f"{place}.content.{index}", part.type)
        text = text or self.refusal or ""
        return without_sources(text) if self.role == "assistant" else text, images


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: str = "function"
    function: Function | None = None


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(Tool):
    allowed_tools: AllowedTools | None = None


class TemplateOptions(Exact):
    enable_thinking: bool | None = None
    thinking: bool | None = None


class ChatBody(Body):
    """Without `memory`, it answers from the server's own bank if that holds documents."""

    messages: list[Message] = Field(min_length=1)
    logprobs: StrictBool | None = None
    top_logprobs: int | None = None
    reasoning_effort: Effort | None = None
    thinking_budget: int | None = Field(default=None, description="In tokens, in place of `reasoning_effort`.")
    chat_template_kwargs: TemplateOptions | None = None
    continue_final_message: bool | None = Field(default=None, description="Goes on from the assistant's last message.")
    add_generation_prompt: bool | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Function] | None = None
    function_call: Literal["none", "auto"] | Function | None = None

    def with_memory(self, adapter: str) -> api.AskRequest:
        if self.truncate_prompt_tokens not in (None, -1):
            raise BadParameter("truncate_prompt_tokens", "'truncate_prompt_tokens' needs 'memory': false in a chat")
        memory = self.memory if isinstance(self.memory, Memory) else Memory()
        user = memory.user
        if memory.remember and not user:  # OpenAI's own fields for who is asking.
            user = str((self.model_extra or {}).get("user") or (self.model_extra or {}).get("safety_identifier") or "")
        return self._chat(adapter, {"user": user, "remember": memory.remember, "ttl": memory.ttl})

    def without_memory(self, adapter: str) -> api.GenerateRequest:
        ask = self._chat(adapter, {})
        request = self._generation(ask)
        shared = {
            name: getattr(ask, name) for name in ("system", "history", "later", "tools", "continue_last", "images")
        }
        request.chat.CopyFrom(api.Chat(message=ask.question, **shared))
        return request

    def _chat(self, adapter: str, more: AskOptions) -> api.AskRequest:
        if self.top_logprobs and not self.logprobs:
            raise BadParameter("top_logprobs", "'top_logprobs' needs 'logprobs'")
        if self.add_generation_prompt is False and not self.continue_final_message:
            raise BadParameter("add_generation_prompt", "'add_generation_prompt' is false only to continue a message")
        logprobs = self.top_logprobs or 0 if self.logprobs else None
        request = self._ask("", adapter, more | {"logprobs": logprobs, "thinking_budget": self._thinking_budget()})
        with fitting("'messages' or 'tools'"):
            request.MergeFrom(self._conversation())
            request.tools.CopyFrom(self._offer())
        return request

    def _conversation(self) -> api.AskRequest:
        """The question is the user's last message, or if there are only instructions, the last of those."""
        turns = [message.turn(f"messages.{index}") for index, message in enumerate(self.messages)]
        turns = [turn for turn in turns if turn.role != api.ROLE_ASSISTANT or turn.text or turn.calls or turn.images]
        opening = len(list(takewhile(lambda turn: turn.role == api.ROLE_SYSTEM, turns[:-1])))
        if len(turns) == opening + 1 and turns[-1].role == api.ROLE_SYSTEM:
            turns[-1].role = api.ROLE_USER
        if not any(turn.role == api.ROLE_USER for turn in turns):
            turns.insert(opening, api.Turn(role=api.ROLE_USER))
        last = max(index for index, turn in enumerate(turns) if turn.role == api.ROLE_USER)
        if any(turn.images for turn in turns[:opening]):
            raise BadParameter("messages", "only the user's messages can have images")
        speaker = f"{turns[last].name}: " if turns[last].name else ""
        for image in turns[last].images:
            image.after_characters += len(speaker)
        return api.AskRequest(
            system="\n\n".join(turn.text for turn in turns[:opening]),
            history=turns[opening:last],
            question=speaker + turns[last].text,
            images=turns[last].images,
            later=turns[last + 1 :],
            continue_last=bool(self.continue_final_message),
        )

    def _offer(self) -> api.Tools:
        tools = self.tools or [Tool(function=function) for function in self.functions or ()]
        choice = self.tool_choice or self.function_call or "auto"
        if choice == "none":
            return api.Tools()
        offered = _functions_of(tools, "tools")
        chosen = list(offered)
        is_named = False
        if isinstance(choice, Function):
            chosen, is_named = [choice.name], True
        elif isinstance(choice, ToolChoice):
            allowed = choice.allowed_tools
            chosen, is_named = list(_functions_of(allowed.tools if allowed else [choice], "tool_choice")), not allowed
            choice = allowed.mode if allowed else choice
        required = is_named or choice == "required"
        if (unknown := set(chosen) - offered.keys()) or (required and not chosen):
            raise BadParameter("tool_choice", f"'tools' lacks {quoted(min(unknown)) if unknown else 'a tool to call'}")
        single = is_named or self.parallel_tool_calls is False or bool(self.functions)
        return api.Tools(tools=[_tool_message(offered[name]) for name in chosen], required=required, single=single)

    def _thinking_budget(self) -> int | None:
        if self.thinking_budget is not None:
            return self.thinking_budget
        options = self.chat_template_kwargs or TemplateOptions()
        effort = self.reasoning_effort or ("medium" if options.enable_thinking or options.thinking else "none")
        return _THINKING_BUDGETS.get(effort)


def _functions_of(tools: list[Tool], place: str) -> dict[str, Function]:
    functions = {}
    for tool in tools:
        if not tool.function:
            raise unsupported(place, tool.type)
        functions[tool.function.name] = tool.function
    return functions


def _tool_message(function: Function) -> api.Tool:
    parameters = _json(function.parameters or {})
    return api.Tool(name=function.name, description=function.description, parameters=parameters, strict=function.strict)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
