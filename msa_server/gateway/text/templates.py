"""How passages and questions are framed for the memory, and the adapted answer's prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msa_server.gateway.text.outline import Place
from msa_server.gateway.text.tokenizer import Control, Tokenizer, Turn, spelled


@dataclass(frozen=True)
class Passage:
    number: int
    document_id: str
    title: str
    text: str
    # Where the text begins in its document, and on which page.
    start: int = 0
    page: int | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    place: Place = field(default_factory=Place)

    @property
    def titled(self) -> str:
        """What the model reads."""
        return titled(self.title, self.place, self.text)


def titled(title: str, place: Place, text: str) -> str:
    """The text after a line for each of its title, its sheet and the headings before it."""
    lines = dict.fromkeys([title, place.sheet, *place.headings[: place.inherited]])
    return "".join(f"{line}\n" for line in lines if line) + place.table_header + text


class Templates:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        # A model without ChatML's tokens uses its own beginning and end.
        self._start = _present(tokenizer.controls.get("<|im_start|>") or tokenizer.bos)
        self._end = _present(tokenizer.controls.get("<|im_end|>") or tokenizer.eos)
        self._chat = tokenizer.chat_frame()
        self.memory_prefix = [*self._start, *tokenizer.ids("user\n")]

    def passage(self, number: int, text: str) -> list[int]:
        """Stage 1's input."""
        return [*self._start, *self.tokenizer.ids(f"[{number}]. {text}[{number}]"), *self._end]

    def number_tokens(self, number: int) -> int:
        """What the number takes of a `passage`, with its frame."""
        return len(self.passage(number, ""))

    def answer_prompt(
        self,
        question: str,
        passages: Sequence[Passage],
        system: str = "",
        history: Sequence[Turn] = (),
        thinking: bool = False,
    ) -> tuple[list[int], list[int]]:
        """A `chat_prompt`. `passages` come best first, and the best is shown last, next to the question."""
        context = "\n\n".join(passage.titled.strip() for passage in reversed(passages))
        turn = f"{context}\n\nBased on the text above, answer this question: {question}" if passages else question
        return self.chat_prompt(turn, system, history, thinking)

    def chat_prompt(
        self, turn: str, system: str = "", history: Sequence[Turn] = (), thinking: bool = False
    ) -> tuple[list[int], list[int]]:
        """All that comes before the user's last turn, and the rest."""
        before, after = (
            self.tokenizer.chat_frame(system, history, thinking) if system or history or thinking else self._chat
        )
        tokens = self.tokenizer.encode([*before, turn, *after])
        opening = len(spelled(before))
        cut = sum(end <= opening for _, end in tokens.offsets)
        return tokens.ids[:cut], tokens.ids[cut:]


def _present(control: Control | None) -> list[int]:
    return [control.id] if control else []
