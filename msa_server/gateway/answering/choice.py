"""One choice as it is written: tokens in, deltas out."""

from msa_core.rpc.services import Stream
from msa_server.gateway.answering.events import Completion, Delta, Finish
from msa_server.gateway.answering.run import Run
from msa_server.gateway.nodes.results import Scores, TokenBatch
from msa_server.gateway.text.streaming import AnswerText, Detokenizer, StopStrings, spell


class Choice:
    def __init__(self, run: Run, index: int, stripped: bool) -> None:
        self.index = index
        self.completion = Completion()
        # The tokens between the prompt and the answer: a native checkpoint's retrieval, or reasoning.
        self.opening: list[int] = []
        self.tokens_left = run.tokens_left
        self._run = run
        self._detokenizer = Detokenizer(run.decode)
        self._text = (AnswerText if stripped else StopStrings)(run.modes.stop_strings)
        self._texts: list[str] = []

    async def write(self, batches: Stream[TokenBatch]) -> Stream[Delta]:
        """A delta for each batch."""
        async for batch in batches:
            token_ids = self._run.text_ids(batch)
            if token_ids:
                yield self._delta(token_ids, batch.scores if self._run.modes.report else [])
            if len(token_ids) < len(batch.ids) or self._text.stopped:
                self.completion.finish = Finish.STOP
                break
        held = self._text.flush()
        if held:
            yield Delta(held, choice=self.index)
        self.completion.text = "".join(self._texts) + held
        if not self.index:
            self._run.stop_string = self._text.matched

    def _delta(self, token_ids: list[int], scores: list[Scores]) -> Delta:
        """Keeps the tokens as far as the one that completes a stop string."""
        text, count = spell(token_ids, self._detokenizer, self._text)
        self._run.spend(count)
        self._texts.append(text)
        delta = Delta(text, choice=self.index, token_ids=token_ids[:count], scores=scores[:count])
        self.completion.token_ids += delta.token_ids
        self.completion.scores += delta.scores
        return delta
