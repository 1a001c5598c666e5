"""What the command prints. Results go to standard output, and all else to standard error."""

import json
from typing import Any

from msa_core.proto import api
from msa_server.gateway.text.memories import OWNER
from msa_server.messages import fields
from msa_server.metadata import plain
from msa_server.terminal import safe

_OPTIONAL = ("title", "page", "slide", "sheet", "headings", "metadata")

# The keys that an answer has only if they say something.
_WHERE_SET = ("candidates", "remembered", "choices", "prompt", "reasoning", "claims", "unsupported", "relevance")


def excerpt(text: str, width: int = 100) -> str:
    line = " ".join(safe(text).split())
    return line if len(line) <= width else line[: width - 1] + "…"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def finish_reason(answer: api.Answer) -> str:
    return str(api.FinishReason.Name(answer.finish_reason)).removeprefix("FINISH_REASON_").lower()


def answer_json(answer: api.Answer) -> dict[str, Any]:
    values = fields(answer)
    return {
        "question": answer.question,
        "answer": answer.text,
        "finish_reason": finish_reason(answer),
        "citations": list(map(_passage_json, values["citations"])),
        "rounds": list(map(_round_json, answer.rounds)),
        "transcript": answer.transcript,
        "usage": values["usage"],
        "timings": values["timings"],
        "notices": list(answer.notices),
        **({"refusal": answer.refusal} if answer.refusal else {}),
        "missing_shards": list(answer.missing_shards),
        "model_fingerprint": answer.model_fingerprint,
    } | {name: values[name] for name in _WHERE_SET if values[name]}


def hit_json(hit: api.SearchHit) -> dict[str, Any]:
    return _passage_json(fields(hit))


def _passage_json(values: dict[str, Any]) -> dict[str, Any]:
    """Only a memory has its time, so that two banks of the same files print the same."""
    is_memory = OWNER in (values["metadata"] or {})
    return _without_blanks({key: value for key, value in values.items() if is_memory or key != "time"})


def document_json(document: api.Document) -> dict[str, Any]:
    described = {"title": document.title, "metadata": plain(document.metadata)}
    return _without_blanks({"id": document.id, "text": document.text} | described)


def _round_json(routed: api.Round) -> dict[str, Any]:
    """Timings and documents' ids come with --explain."""
    explained = routed.HasField("timings")
    hits = {
        str(selection.layer): [
            {"number": hit.number, "score": hit.score} | ({"id": hit.id} if explained else {}) for hit in selection.hits
        ]
        for selection in routed.selections
    }
    return {"routing": hits} | ({"timings": fields(routed.timings)} if explained else {})


def _without_blanks(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value or key not in _OPTIONAL}
