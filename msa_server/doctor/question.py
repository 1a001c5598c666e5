"""A question from end to end, through an embedded server whose bank is in a temporary folder."""

import tempfile
import time

import torch

from msa_core.checkpoint import Checkpoint
from msa_server.client.blocking import Client
from msa_server.doctor.check import Failure

REMEDY = "Mend any failure above first. If there is none, `msa ask` with the same --model and --device shows more"
_DOCUMENTS = {
    "lighthouse": "The lighthouse at Skerry Point was first lit in 1874. Its lamp burned paraffin until 1931.",
    "orchard": "The orchard behind the mill has forty pear trees, which are pruned every February.",
    "ferry": "The ferry to Holm leaves at a quarter past seven, and takes fifty minutes in calm weather.",
}
_QUESTION = "When was the lighthouse at Skerry Point first lit?"
_TOKENS = 16
_SECONDS = 600


def check_question(checkpoint: Checkpoint, device: torch.device) -> str:
    """The answer's words aren't judged, so that any weights will do."""
    with (
        tempfile.TemporaryDirectory(prefix="msa-doctor-") as data,
        Client.embedded(model=checkpoint.folder, data=data, device=str(device), timeout=_SECONDS) as client,
    ):
        client.add(_DOCUMENTS)
        if not client.search(_QUESTION).hits:
            raise Failure(f"routing found none of the {len(_DOCUMENTS)} documents that were added. {REMEDY}")
        started = time.monotonic()
        answer = client.ask(_QUESTION, max_tokens=_TOKENS, max_round_tokens=_TOKENS, max_rounds=2)
        seconds = time.monotonic() - started
    tokens = answer.usage.completion_tokens
    if not tokens:
        raise Failure(f"the model wrote nothing, and finished with {answer.finish_reason}. {REMEDY}")
    return (
        f"{len(_DOCUMENTS)} documents were encoded and searched on {device}, and {tokens} tokens took {seconds:.1f} s"
    )
