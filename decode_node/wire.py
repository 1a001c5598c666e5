"""Between protobuf and a decode node."""

import asyncio

import numpy

from decode_node.beams.search import Beam, BeamSettings
from decode_node.constraints.grammar import Grammars
from msa_core.engine.engine import Engine
from msa_core.engine.request import Request, Token
from msa_core.engine.sequence import Finish
from msa_core.engine.wire import read_request, scored_token
from msa_core.errors import InvalidArgument
from msa_core.proto import api, node
from msa_core.sampling.decoding import Decoding, Report, Rules
from msa_core.sampling.params import Penalties, Sampling, Stopping, require_alternatives

_REASONS = {None: None, Finish.STOP: api.FINISH_REASON_STOP, Finish.LENGTH: api.FINISH_REASON_LENGTH}
_MOST_BEAMS = 256


async def read_start(start: node.Start, engine: Engine, grammars: Grammars) -> Request:
    request = read_request(start.prompt, engine, start.urgency, Stopping.from_proto(start.stopping), start.token_ids)
    rules = None
    if start.HasField("rules"):  # A grammar may take a second to compile.
        rules = await asyncio.to_thread(_read_rules, start.rules, request, engine.model.checkpoint.vocabulary, grammars)
    if start.prediction:
        engine.model.checkpoint.require_tokens(start.prediction)
    request.decoding = Decoding(
        sampling=Sampling.from_proto(start.sampling),
        rules=rules,
        report=_read_report(start),
        speculates=not start.no_speculation,
        prediction=tuple(start.prediction),
    )
    return request


def read_beams(start: node.Start) -> BeamSettings:
    if not 1 <= start.beams.width <= _MOST_BEAMS or not abs(start.beams.length_penalty) <= 10:
        raise InvalidArgument(f"a beam search needs a width of 1 to {_MOST_BEAMS}, and a length penalty of -10 to 10")
    return BeamSettings(
        width=start.beams.width,
        length_penalty=start.beams.length_penalty,
        stopping=Stopping.from_proto(start.stopping),
        stop_strings=tuple(start.beams.stop_strings),
        stripped=start.beams.stripped,
    )


def token_message(token: Token) -> node.Token:
    scores = scored_token(token.scores) if token.scores else None
    return node.Token(id=token.id, finish_reason=_REASONS[token.finish], scores=scores)


def beams_message(finished: list[tuple[float, Beam]]) -> node.Beams:
    message = node.Beams()
    for score, beam in finished:
        tokens = [node.Token(id=scores.id, scores=scored_token(scores)) for scores in beam.scores]
        message.finished.add(score=score, tokens=tokens)
    return message


def _read_rules(message: node.Rules, request: Request, vocabulary: int, grammars: Grammars) -> Rules:
    if message.answer_start < 0:
        raise InvalidArgument("answer_start can't be negative")
    ends = tuple(token for token in request.stopping.stop_token_ids if 0 <= token < vocabulary)
    return Rules(
        penalties=Penalties.from_proto(message.penalties, vocabulary),
        prompt_ids=numpy.unique(numpy.array(request.tokens[: request.prompt.length], numpy.int32)),
        answer_start=message.answer_start,
        min_tokens=message.min_tokens,
        end_token_ids=ends,
        constraint=grammars.compile(message.grammar, ends) if message.grammar else None,
    )


def _read_report(start: node.Start) -> Report | None:
    message = start.report
    report = Report(
        logprobs=require_alternatives("logprobs", message.logprobs) if message.HasField("logprobs") else None,
        logits=message.logits,
        hidden_state=message.hidden_states,
        candidates=read_beams(start).candidates if start.HasField("beams") else 0,
    )
    return None if report == Report() else report
