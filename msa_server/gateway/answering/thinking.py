"""Reasoning in <think> tags, within a budget.

The gateway opens the tag, unless the prompt has, and closes it if the model hasn't in time.
"""

from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server.gateway.answering.choice import Choice
from msa_server.gateway.answering.run import Run
from msa_server.gateway.nodes.generation import Generation
from msa_server.gateway.text.streaming import AnswerText, Detokenizer, spell

_OPEN, _CLOSE = "<think>", "</think>"


class Thinking:
    def __init__(self, run: Run, choice: Choice, parent: Generation) -> None:
        # Afterwards, the one to fork the answer from.
        self.generation = parent
        self._run = run
        self._choice = choice
        self._tokenizer = run.model.tokenizer

    async def deltas(self) -> Stream[api.Delta]:
        """Leaves the choice's opening ready for its answer."""
        run, choice, tokenizer = self._run, self._choice, self._tokenizer
        if not tokenizer.ends_with(run.prompt_ids, _OPEN):
            choice.opening += self._ids(f"{_OPEN}\n")
        detokenizer, text, thoughts = Detokenizer(tokenizer.decode), AnswerText([_CLOSE]), []
        if budget := min(run.modes.asked.thinking_budget, choice.tokens_left):
            settings = run.modes.for_thinking(choice.index, len(choice.opening))
            self.generation = await self.generation.fork(choice.opening, run.for_fork(settings, budget))
            async for batch in self.generation.batches():
                token_ids = run.text_ids(batch)
                thought, count = spell(token_ids, detokenizer, text)
                run.count_tokens(count)
                run.usage.reasoning_tokens += count
                choice.tokens_left -= count
                choice.opening += token_ids[:count]
                if thought:
                    thoughts.append(thought)
                    yield api.Delta(reasoning=thought, choice=choice.index)
                if text.stopped:
                    await self.generation.hold(len(choice.opening))
                    choice.opening = tokenizer.through(choice.opening, _CLOSE)
                    break
        if held := text.flush():
            yield api.Delta(reasoning=held, choice=choice.index)
        choice.result.reasoning = "".join(thoughts) + held
        choice.opening += self._ids("\n\n" if text.stopped else f"\n{_CLOSE}\n\n")

    def _ids(self, ours: str) -> list[int]:
        """To some tokenizers the tags are control tokens."""
        return self._tokenizer.encode(self._tokenizer.parse(ours)).ids
