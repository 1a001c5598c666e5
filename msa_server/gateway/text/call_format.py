"""How a model writes tool calls. Every family's form fits one pattern, whose parts its chat template shows:

opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from msa_server.gateway.text.conversation import Call, Tool

PROBE_TOOL = Tool("probe_tool", "A probe.", {"type": "object", "properties": {"probe_key": {"type": "integer"}}})
# Some templates take only ids of nine letters and digits.
PROBE_CALLS = [Call(f"call0000{index}", PROBE_TOOL.name, json.dumps({"probe_key": index})) for index in (1, 2)]
_PROBES = re.compile(rf'{PROBE_TOOL.name}|\{{\s*"probe_key":\s*\d\s*\}}')


class CallFormat(NamedTuple):
    opening: str
    middle: str
    closing: str
    # None if the model makes one call at a time.
    between: str | None = None
    # False if the template leaves the calls of earlier turns to its caller.
    is_rendered: bool = True

    def written(self, calls: Sequence[Call]) -> str:
        each = (call.name + self.middle + call.arguments for call in calls)
        return self.opening + (self.between or "").join(each) + self.closing


# For a model that has no format, and must call all the same.
PLAIN = CallFormat('{"name": "', '", "arguments": ', "}")
_TAGGED = CallFormat('<tool_call>\n{"name": "', PLAIN.middle, "}\n</tool_call>")


def format_shown_by(prompt: str, replies: Sequence[str]) -> CallFormat | None:
    """`prompt` offers the probe tool. `replies` call it once, and if the template allows that, twice."""
    parts = [_PROBES.split(reply.strip()) for reply in replies]
    if parts and len(parts[0]) == 3 and all(parts[0][:2]):
        opening, middle, closing = parts[0]
        return CallFormat(opening, middle, closing, parts[1][2] if parts[1:] and len(parts[1]) == 5 else None)
    if "<tool_call>" in prompt and '"arguments"' in prompt:
        return _TAGGED._replace(between=f"{_TAGGED.closing}\n{_TAGGED.opening}", is_rendered=False)
    return None
