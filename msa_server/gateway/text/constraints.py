"""A request's JSON schema or regular expression, as a grammar for llguidance."""

import json
import re
from typing import Literal, NamedTuple

from llguidance import LLMatcher

from msa_core.errors import InvalidArgument, quoted
from msa_server import limits
from msa_server.metadata import json_object

# With free white space, a weak model may write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# In llguidance's messages: places in, and lines of, a grammar that the caller never saw.
_ABOUT_GRAMMAR = re.compile(r"^at \d+\(\d+\): |^ *(\d* *\|.*|\^+$)", re.MULTILINE)


class Constraint(NamedTuple):
    kind: Literal["json_schema", "regex"]
    text: str


def grammar_of(constraint: Constraint, after_marker: bool) -> str:
    """An answer that follows a marker on the same line may open with a space."""
    kind, text = constraint
    limits.require_short(f"the {kind}", text, limits.CONSTRAINT_CHARACTERS)
    if kind == "regex":
        grammar = _valid(kind, LLMatcher.grammar_from_regex(text))
        return _valid(kind, LLMatcher.grammar_from_regex(f" ?(?:{text})")) if after_marker else grammar
    schema = json_object(text, "the json_schema") | {"x-guidance": _LAYOUT}
    opening = '" "? ' if after_marker else ""
    return _valid(kind, f"start: {opening}body\nbody: %json {json.dumps(schema)}")


def _valid(kind: str, grammar: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        reason = " ".join(_ABOUT_GRAMMAR.sub("", messages[0]).split())
        raise InvalidArgument(f"the {kind} can't be used: {quoted(reason, 300)}")
    return grammar
