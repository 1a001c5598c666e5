"""Scored tokens in the OpenAI API's two shapes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from msa_core.proto import api


def for_chat(tokens: Sequence[api.ScoredToken]) -> dict[str, Any]:
    return {"content": [_entry(token) | {"top_logprobs": list(map(_entry, token.top))} for token in tokens]}


def for_completion(tokens: Sequence[api.ScoredToken], offset: int) -> dict[str, Any]:
    """`offset` is where the first of them stands in the text."""
    scored = [token if token.HasField("logprob") else None for token in tokens]
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token and token.logprob for token in scored],
        "top_logprobs": [token and _by_text(token) for token in scored],
        "text_offset": list(accumulate((len(token.text) for token in tokens), initial=offset))[:-1],
    }


def _entry(token: api.ScoredToken | api.Alternative) -> dict[str, Any]:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.utf8)}


def _by_text(token: api.ScoredToken) -> dict[str, float]:
    """Of two that are spelled alike, the likelier. The chosen one is always there."""
    return {token.text: token.logprob} | {other.text: other.logprob for other in reversed(token.top)}
