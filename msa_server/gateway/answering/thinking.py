"""Reasoning in <think> tags, within a budget.

The gateway opens the tag, unless the prompt has, and closes it if the model hasn't in time.
"""

from msa_core.rpc.services import Stream
from msa_server.gateway.answering.choice import Choice
from msa_server.gateway.answering.events import Delta
from msa_server.gateway.answering.run import Run
from msa_server.gateway.nodes.generation import Generation
from msa_server.gateway.text.streaming import AnswerText, Detokenizer, spell

_OPEN = "<think>"
_CLOSE = "</think>"


class Thinking:
    def __init__(self, run: Run, choice: Choice, parent: Generation) -> None:
        # Once `deltas` has ended, the generation to fork the answer from.
        self.generation = parent
        self._run = run
        self._choice = choice
        self._tokenizer = run.model.tokenizer
        self._text = AnswerText([_CLOSE])

    async def deltas(self) -> Stream[Delta]:
        """Leaves the choice's opening ready for its answer."""
        choice = self._choice
        if not self._tokenizer.ends_with(self._run.prompt_ids, _OPEN):
            choice.opening += self._ids(f"{_OPEN}\n")
        thoughts = []
        async for thought in self._think():
            if thought:
                thoughts.append(thought)
                yield Delta(reasoning=thought, choice=choice.index)
        choice.completion.reasoning = "".join(thoughts)
        choice.opening += self._ids("\n\n" if self._text.stopped else f"\n{_CLOSE}\n\n")

    async def _think(self) -> Stream[str]:
        run = self._run
        choice = self._choice
        budget = min(run.modes.thinking_budget or 0, choice.tokens_left)
        if not budget:
            return
        decoding = run.thinking(choice.index, len(choice.opening), budget)
        self.generation = await self.generation.fork(choice.opening, decoding)
        detokenizer = Detokenizer(self._tokenizer.decode)
        async for batch in self.generation.batches():
            token_ids = run.text_ids(batch)
            thought, count = spell(token_ids, detokenizer, self._text)
            run.spend(count)
            run.meter.usage.reasoning_tokens += count
            choice.tokens_left -= count
            choice.opening += token_ids[:count]
            yield thought
            if self._text.stopped:
                await self.generation.hold(len(choice.opening))
                choice.opening = self._tokenizer.through(choice.opening, _CLOSE)
                break
        yield self._text.flush()

    def _ids(self, ours: str) -> list[int]:
        """To some tokenizers the tags are control tokens."""
        return self._tokenizer.encode(self._tokenizer.parse(ours)).ids
