"""One Generate call on a decode node."""

import asyncio
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import zip_longest

from decode_node.constraints.grammar import Grammars
from decode_node.feeds import Sender
from decode_node.rules import Rules
from decode_node.speculation.lookup import Lookup
from msa_core.engine.policy import Policy
from msa_core.engine.sequence import Finish, Sequence
from msa_core.errors import InvalidArgument, MsaError
from msa_core.kv.block_keys import BlockKeys
from msa_core.kv.keys import Chain
from msa_core.kv.retention import Session
from msa_core.models.loader import Model
from msa_core.proto import api, node
from msa_core.sampling.params import Sampling, Stopping, require_alternatives

_REASONS = {None: None, Finish.STOP: api.FINISH_REASON_STOP, Finish.LENGTH: api.FINISH_REASON_LENGTH}


@dataclass(eq=False)
class Request:
    sequence: Sequence
    sampling: Sampling
    prompt_ids: list[int]
    # Of the first token after the prompt.
    first_position: int
    lookup: Lookup
    adapter: str = ""
    report: node.Report | None = None
    rules: Rules | None = None
    # Set by a step in which its rules couldn't be followed.
    failure: MsaError | None = None
    # The prompt's last hidden state, from which a fork chooses its own first token.
    state: Collection[float] = ()
    # Set while its Generate call runs.
    sender: Sender = field(init=False)
    # Set when it has blocks that a prefill node must fill, and the other while it hasn't.
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    supplied: asyncio.Event = field(default_factory=asyncio.Event)
    # For its Generate call: a failure, or None when the call may be over.
    outbox: asyncio.Queue[Exception | None] = field(default_factory=asyncio.Queue)

    def emit(self, tokens: list[node.Token], draft: Iterable[int] = ()) -> int:
        """Records and sends tokens, as far as the first that the draft didn't foresee. Returns how many it did."""
        sequence, accepted = self.sequence, 0
        if self.failure:
            sequence.finished = True
            self.outbox.put_nowait(self.failure)
            return 0
        for token, guess in zip_longest(tokens, draft):
            if reason := _REASONS[sequence.append(token.id)]:
                token.finish_reason = reason
            self.lookup.append(token.id)
            if reason or self.report:
                self.sender.send(node.Event(token=token))
            else:
                self.sender.send_token_id(token.id)
            if token.id != guess or sequence.finished:
                break
            accepted += 1
        if sequence.finished:
            self.outbox.put_nowait(None)
        return accepted


async def read_request(start: node.Start, model: Model, policy: Policy, grammars: Grammars) -> Request:
    """Checks it, so that it can't fail the batch that it joins."""
    prompt, tokens, checkpoint = start.prompt, list(start.token_ids), model.checkpoint
    if prompt.memory.max_chunks < 0 or start.report.candidates < 0:
        raise InvalidArgument("max_chunks and candidates can't be negative")
    end, routers = prompt.first_position + len(prompt.token_ids), set(prompt.memory.layers)
    checkpoint.require_positions(end + len(tokens))
    checkpoint.require_tokens(prompt.token_ids)
    checkpoint.require_tokens(every := [*prompt.prefix_ids, *prompt.token_ids, *tokens])
    require_alternatives("logprobs", start.report.logprobs)
    if not routers <= set(range(checkpoint.depth)):
        raise InvalidArgument(f"memory layers must be between 0 and {checkpoint.depth - 1}")
    keys = BlockKeys(Chain.of(prompt), len(prompt.prefix_ids), end, checkpoint.depth, routers)
    keys.rewrite(0, tokens)
    sequence = Sequence(
        [keys.prompt_tokens + prompt.memory.max_chunks * (layer in routers) for layer in range(checkpoint.depth)],
        checkpoint.max_positions - end + 1,  # The last token is sampled but never fed, so it needs no position.
        Stopping.from_proto(start.stopping),
        keys,
        policy.rank(start.urgency),
        start.urgency.priority,
        Session.from_proto(prompt.session),
        tokens=tokens,
    )
    request = Request(
        sequence,
        Sampling.from_proto(start.sampling),
        every[: keys.prompt_tokens],
        end,
        Lookup(prompt.token_ids),
        model.require_adapter(prompt.adapter),
        start.report if start.report.ListFields() else None,
    )
    if tokens:
        request.lookup.rewrite(0, tokens)
    if start.HasField("rules"):
        about = (request.prompt_ids, sequence.stopping.stop_token_ids, checkpoint.vocabulary)
        request.rules = await asyncio.to_thread(Rules, start.rules, *about, grammars)
    return request
