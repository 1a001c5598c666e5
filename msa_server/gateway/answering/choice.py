"""One choice as it is written: tokens in, deltas out."""

from msa_core.proto import api, node
from msa_core.rpc.services import Stream
from msa_server.gateway.answering.run import Run
from msa_server.gateway.nodes.inbox import TokenBatch
from msa_server.gateway.text.streaming import AnswerText, Detokenizer, StopStrings, spell


class Choice:
    def __init__(self, run: Run, index: int, stripped: bool) -> None:
        self.index = index
        self.result = api.Choice(finish_reason=api.FINISH_REASON_LENGTH)
        # What lies between the prompt and its answer, and how many more tokens it may take.
        self.opening: list[int] = []
        self.tokens_left = run.tokens_left
        self._run = run
        self._scored = bool(run.modes.report.ListFields())
        self._detokenizer = Detokenizer(run.model.tokenizer.decode)
        self._text = (AnswerText if stripped else StopStrings)(run.modes.stops)
        self._texts: list[str] = []

    async def write(self, batches: Stream[TokenBatch]) -> Stream[api.Delta]:
        """A delta for each batch."""
        result = self.result
        async for batch in batches:
            token_ids = self._run.text_ids(batch)
            if token_ids:
                yield self._delta(token_ids, batch.details)
            if len(token_ids) < len(batch.ids) or self._text.stopped:
                result.finish_reason = api.FINISH_REASON_STOP
                break
        if held := self._text.flush():
            yield api.Delta(text=held, choice=self.index)
        result.text = "".join(self._texts) + held
        if self._run.modes.asked.HasField("logprobs"):
            result.cumulative_logprob = sum(token.logprob for token in result.tokens)

    def _delta(self, token_ids: list[int], details: list[node.Token]) -> api.Delta:
        """Of the tokens as far as the one that completes a stop string."""
        text, count = spell(token_ids, self._detokenizer, self._text)
        kept = token_ids[:count]
        self._run.count_tokens(count)
        self._texts.append(text)
        self.result.token_ids.extend(kept)
        delta = api.Delta(token_ids=kept, text=text, choice=self.index)
        if self._scored:
            for token in details[:count]:
                token.scores.id = token.id
                delta.tokens.append(self._run.spelled(token.scores))
            self.result.tokens.extend(delta.tokens)
        return delta
