"""A request's JSON schema, regular expression or tools, as a grammar for llguidance."""

import json
import re
from typing import Any, Literal, NamedTuple

from llguidance import LLMatcher

from msa_core.errors import InvalidArgument, quoted
from msa_server import limits
from msa_server.gateway.text.conversation import Tool
from msa_server.gateway.text.tool_use import ToolUse
from msa_server.metadata import json_object

# With free white space, a weak model may write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# In llguidance's messages: places in, and lines of, a grammar that the caller never saw.
_ABOUT_GRAMMAR = re.compile(r"^at \d+\(\d+\): |^ *(\d* *\|.*|\^+$)", re.MULTILINE)


class Constraint(NamedTuple):
    kind: Literal["json_schema", "regex"]
    text: str


def grammar_of(constraint: Constraint | None, use: ToolUse | None, after_marker: bool) -> str:
    """An answer that follows a marker on the same line may open with a space."""
    opening = '" "? ' if after_marker else ""
    if constraint:
        kind, text = constraint
        limits.require_short(f"the {kind}", text, limits.CONSTRAINT_CHARACTERS)
        if kind == "regex":
            if use:
                raise InvalidArgument("a regex can't go with tools")
            grammar = _valid(kind, LLMatcher.grammar_from_regex(text))
            return _valid(kind, LLMatcher.grammar_from_regex(f" ?(?:{text})")) if after_marker else grammar
    body = f"body: {_json(json_object(constraint.text, 'the json_schema'))}" if constraint else ""
    if not use:
        return _valid("json_schema", f"start: {opening}body\n{body}")
    rules = use.rules(list(map(_arguments_of, use.tools)), "body" if constraint else None)
    return _valid("schema of a tool", f"start: {opening}reply\n{rules}\n{body}")


def _arguments_of(tool: Tool) -> str:
    """A model that may add arguments of its own tends not to stop, so it may only where the schema says so."""
    closed = {"additionalProperties": False} if "properties" in tool.parameters or not tool.parameters else {}
    return _json(closed | tool.parameters | {"type": "object"}, lenient=not tool.strict)


def _json(schema: dict[str, Any], lenient: bool = False) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | {'lenient': lenient}})}"


def _valid(kind: str, grammar: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        reason = " ".join(_ABOUT_GRAMMAR.sub("", messages[0]).split())
        raise InvalidArgument(f"the {kind} can't be used: {quoted(reason, 300)}")
    return grammar
