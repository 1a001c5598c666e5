"""Turns a document into the passages that a bank will store."""

from msa_core.checkpoint import Checkpoint
from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_server.gateway.catalog.rows import Draft
from msa_server.gateway.text.splitting import split_pages
from msa_server.gateway.text.templates import Templates, titled


def draft(document: api.Document, first: int, limit: int, checkpoint: Checkpoint, templates: Templates) -> list[Draft]:
    """Passages of at most `limit` tokens, numbered from `first`."""
    drafts = []
    pieces = split_pages(document.text, document.page_starts, limit, templates.tokenizer)
    for number, (start, page, text) in enumerate(pieces, first):
        tokens = len(templates.passage(number, titled(document.title, text)))
        if tokens > checkpoint.max_positions:
            raise InvalidArgument(
                f"the document {quoted(document.id)} has a passage of {tokens} tokens, and the model's limit is "
                f"{checkpoint.max_positions}; use a bank that splits documents"
            )
        drafts.append(Draft(text, start, page, tokens, -(-tokens // checkpoint.chunk_tokens)))
    return drafts
