"""How passages and questions are framed for the memory, and the adapted answer's prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from msa_server.gateway.text.answer_prompt import USUAL_PROMPT, AnswerPrompt
from msa_server.gateway.text.chat_template import ChatTemplate
from msa_server.gateway.text.conversation import ALONE, Conversation
from msa_server.gateway.text.languages import is_english_question
from msa_server.gateway.text.memories import OWNER
from msa_server.gateway.text.outline import Place
from msa_server.gateway.text.tokenizer import Control, Tokenizer, spelled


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
    # Its document's, in seconds since 1970.
    time: float | None = None
    # It is a memory that revises another which the model is shown.
    is_update: bool = False

    @property
    def titled(self) -> str:
        """What is encoded and reranked."""
        return titled(self.title, self.place, self.text)

    @property
    def is_memory(self) -> bool:
        return OWNER in self.metadata

    @property
    def shown(self) -> str:
        """What the model reads. A memory has its time."""
        if not self.is_memory or self.time is None:
            return self.titled
        return f"[{datetime.fromtimestamp(self.time, UTC):%Y-%m-%d %H:%M}] {self.titled}"


def titled(title: str, place: Place, text: str) -> str:
    """The text after a line for each of its title, its sheet and the headings before it."""
    lines = dict.fromkeys([title, place.sheet, *place.headings[: place.inherited]])
    return "".join(f"{line}\n" for line in lines if line) + place.table_header + text


class Templates:
    def __init__(self, tokenizer: Tokenizer, wording: AnswerPrompt = USUAL_PROMPT) -> None:
        self.tokenizer = tokenizer
        self._wording = wording
        # What an operator's wording takes beyond the usual one.
        self.added_tokens = max(0, len(tokenizer.ids(wording.text)) - len(tokenizer.ids(USUAL_PROMPT.text)))
        # A model without ChatML's tokens uses its own beginning and end.
        self._start = _present(tokenizer.controls.get("<|im_start|>") or tokenizer.bos)
        self._end = _present(tokenizer.controls.get("<|im_end|>") or tokenizer.eos)
        self.chat = ChatTemplate(tokenizer)
        self._lone_frame = self.chat.frame()
        self.memory_prefix = [*self._start, *tokenizer.ids("user\n")]

    def passage(self, number: int, text: str) -> list[int]:
        """Stage 1's input."""
        return [*self._start, *self.tokenizer.ids(f"[{number}]. {text}[{number}]"), *self._end]

    def number_tokens(self, number: int) -> int:
        """What the number takes of a `passage`, with its frame."""
        return len(self.passage(number, ""))

    def answer_prompt(
        self, question: str, passages: Sequence[Passage], conversation: Conversation = ALONE, thinking: bool = False
    ) -> tuple[list[int], list[int]]:
        """A `chat_prompt`. `passages` come best first, and the best is shown last, next to the question."""
        return self.chat_prompt(_with_passages(question, passages, self._wording), conversation, thinking)

    def chat_prompt(
        self, turn: str, conversation: Conversation = ALONE, thinking: bool = False
    ) -> tuple[list[int], list[int]]:
        """All that comes before the user's last turn, and the rest."""
        is_lone = conversation == ALONE and not thinking
        before, after = self._lone_frame if is_lone else self.chat.frame(conversation, thinking)
        tokens = self.tokenizer.encode([*before, turn, *after])
        opening = len(spelled(before))
        cut = sum(end <= opening for _, end in tokens.offsets)
        return tokens.ids[:cut], tokens.ids[cut:]


def _with_passages(question: str, passages: Sequence[Passage], wording: AnswerPrompt) -> str:
    if not passages:
        return question
    context = "\n\n".join("That has changed. " * each.is_update + each.shown.strip() for each in reversed(passages))
    if "?" not in question and all(passage.is_memory for passage in passages):
        return f"You remember this from earlier:\n{context}\n\n{question}"
    # Without this word, a small model goes by the memory that is worded more like the question.
    if any(passage.is_update for passage in passages) and question.endswith("?") and is_english_question(question):
        question = f"{question[:-1].removesuffix(' now')} now?"
    return wording.filled(context, question)


def _present(control: Control | None) -> list[int]:
    return [control.id] if control else []
