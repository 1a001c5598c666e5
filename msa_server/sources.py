"""What readers of files and the catalog agree on about where a document came from."""

import hashlib
import json

from msa_core.proto import api

# The sources that aren't paths.
UPLOAD = "upload"
STANDARD_INPUT = "standard input"


def content_digest(document: api.Document) -> str:
    """Of all that is encoded, which leaves out the metadata."""
    content = [document.title, document.text, *document.page_starts]
    if document.sheet or document.slides:
        content += [document.sheet, document.slides]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
