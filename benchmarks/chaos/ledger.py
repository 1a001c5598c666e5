"""The history of some documents that are replaced and deleted, and what a read may have seen of them.

Each document has one writer, so its writes have an order. A read may see any state from the last that was
acknowledged before the read began, to the last that was sent before it ended.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msa_core.proto import api

BANK = "ledger"
# A line is a passage, so a document lies on both shards.
SETTINGS = api.BankSettings(passage_tokens=40)
_LINES = 3
_TAG = re.compile(r"edition (\d+)")


def text_of(id: str, edition: int) -> str:
    return "".join(f"Line {line} of {id} is in edition {edition}.\n\n" for line in range(_LINES))


class Ledger:
    def __init__(self, ids: Iterable[str]) -> None:
        # Each document's states in order: an edition, or None while it is deleted.
        self._states: dict[str, list[int | None]] = {id: [None] for id in ids}
        self._acknowledged = dict.fromkeys(self._states, 0)

    def exists(self, id: str) -> bool:
        return self._states[id][-1] is not None

    def begin(self, id: str, deletes: bool) -> int:
        """Returns the edition that a put must write."""
        edition = len(self._states[id])
        self._states[id].append(None if deletes else edition)
        return edition

    def acknowledge(self, id: str) -> None:
        self._acknowledged[id] = len(self._states[id]) - 1

    def moment(self) -> dict[str, int]:
        """To be taken as a read begins."""
        return dict(self._acknowledged)

    def fault_in_whole(self, began: Mapping[str, int], passages: Iterable[tuple[str, str]]) -> str:
        """Of a read that gave all of the bank, as (id, text) in order. Empty if there is none."""
        texts: defaultdict[str, str] = defaultdict(str)
        for id, text in passages:
            texts[id] += text
        return next(filter(None, (self.fault_in_document(began, id, texts[id]) for id in self._states)), "")

    def fault_in_document(self, began: Mapping[str, int], id: str, text: str) -> str:
        """`text` is empty if the document wasn't found."""
        possible = self._states[id][began[id] :]
        if any(text == (text_of(id, state) if state else "") for state in possible):
            return ""
        return f"{id} was seen in editions {_TAG.findall(text)}, and may be in {possible}"

    def fault_in_mention(self, began: Mapping[str, int], ids: Iterable[str]) -> str:
        """Of a read that cited these, or attended to them."""
        gone = [id for id in ids if id not in self._states or not any(self._states[id][began[id] :])]
        return f"{gone[0]!r} was cited, and had been deleted" if gone else ""
