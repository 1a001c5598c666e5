import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from msa_core.blocks import BlockManager
from msa_core.errors import InvalidArgument
from msa_core.sampling import Stopping
from msa_core.scheduler import Finish, Scheduler, Sequence, State

TOTAL, SIZE = 24, 4


class SchedulerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(BlockManager(TOTAL, SIZE), max_sequences=4)

    def pick(self, data, sequences, *states):
        candidates = [sequence for sequence in sequences if not states or sequence.state in states]
        return data.draw(st.sampled_from(candidates)) if candidates else None

    @rule(context=st.lists(st.integers(1, 20), min_size=2, max_size=2), room=st.integers(1, 60))
    def add(self, context, room):
        self.scheduler.add(Sequence(context, room, Stopping(room, frozenset([0]))))
        self.scheduler.admit()

    @rule(data=st.data())
    def receive(self, data):
        if sequence := self.pick(data, self.scheduler.admitted, State.RECEIVING):
            for layer, bound in enumerate(sequence.context):
                self.scheduler.received(sequence, layer, data.draw(st.integers(1, bound)))
            self.scheduler.advance(sequence, 1)

    @rule(token=st.integers(0, 9))
    def step(self, token):
        for work in self.scheduler.schedule():
            assert work.token_ids and work.start + len(work.token_ids) == len(work.sequence.tokens)
            for context, table in zip(work.context, work.tables, strict=True):
                assert context + len(work.sequence.tokens) <= len(table) * SIZE
            self.scheduler.advance(work.sequence, token)

    @rule(data=st.data(), appended=st.integers(1, 8))
    def rewind(self, data, appended):
        if sequence := self.pick(data, self.scheduler.admitted, State.RUNNING, State.FINISHED):
            in_flight = [work for work in self.scheduler.schedule() if work.sequence is sequence]
            keep = data.draw(st.integers(0, len(sequence.tokens)))
            self.scheduler.rewind(sequence, keep, [5] * appended, Stopping(9))
            assert sequence.computed <= keep and all(work.stale for work in in_flight)

    @rule(data=st.data())
    def abort(self, data):
        if sequence := self.pick(data, [*self.scheduler.admitted, *self.scheduler.waiting]):
            self.scheduler.remove(sequence)
            self.scheduler.admit()

    @invariant()
    def every_block_has_one_owner(self):
        held = [block for sequence in self.scheduler.admitted for table in sequence.tables for block in table]
        assert sorted(held + self.scheduler.blocks._free) == list(range(TOTAL))

    def teardown(self):
        while self.scheduler.admitted or self.scheduler.admit():
            self.scheduler.remove(self.scheduler.admitted[0])
        assert not self.scheduler.waiting and self.scheduler.blocks.in_use == 0


TestScheduler = SchedulerMachine.TestCase


def test_a_prompt_that_can_never_fit_is_refused_with_the_sizes():
    with pytest.raises(InvalidArgument, match=r"101 tokens.*holds 48"):
        Scheduler(BlockManager(TOTAL, SIZE)).add(Sequence([100, 100], 5, Stopping(5)))


def test_generation_ends_where_a_small_pool_does():
    scheduler, sequence = Scheduler(BlockManager(TOTAL, SIZE)), Sequence([45, 45], 500, Stopping(500))
    scheduler.add(sequence)
    scheduler.admit()
    assert [scheduler.advance(sequence, 1) for _ in range(3)] == [None, None, Finish.LENGTH]


def test_a_large_request_is_not_overtaken_and_unused_memory_slots_come_back():
    scheduler = Scheduler(BlockManager(TOTAL, SIZE))
    first, large, small = (Sequence([slots, slots], 4, Stopping(4)) for slots in (28, 28, 4))
    for sequence in (first, large, small):
        scheduler.add(sequence)
    assert scheduler.admit() == [first]
    scheduler.received(first, 0, 4)
    scheduler.received(first, 1, 4)
    assert scheduler.admit() == [large, small]
