"""A request's JSON schema or regular expression, as a grammar for llguidance."""

import json
import re

from llguidance import LLMatcher

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_server import limits
from msa_server.metadata import json_object

# With free white space, a weak model may write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# In llguidance's messages: places in, and lines of, a grammar that the caller never saw.
_ABOUT_GRAMMAR = re.compile(r"^at \d+\(\d+\): |^ *(\d* *\|.*|\^+$)", re.MULTILINE)


def grammar_of(decoding: api.Decoding, after_marker: bool) -> str:
    """Empty without a constraint. An answer that follows a marker on the same line may open with a space."""
    if not (kind := decoding.WhichOneof("constraint")):
        return ""
    limits.require_short(f"the {kind}", getattr(decoding, kind), limits.CONSTRAINT_CHARACTERS)
    if kind == "regex":
        _require_valid(kind, grammar := LLMatcher.grammar_from_regex(decoding.regex))
        if after_marker:
            _require_valid(kind, grammar := LLMatcher.grammar_from_regex(f" ?(?:{decoding.regex})"))
        return grammar
    schema = json_object(decoding.json_schema, "the json_schema")
    opening = '" "? ' * after_marker
    _require_valid(kind, grammar := f"start: {opening}body\nbody: %json {json.dumps(schema | {'x-guidance': _LAYOUT})}")
    return grammar


def _require_valid(kind: str, grammar: str) -> None:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise InvalidArgument(
            f"the {kind} can't be used: {quoted(' '.join(_ABOUT_GRAMMAR.sub('', messages[0]).split()), 300)}"
        )
