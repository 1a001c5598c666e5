"""The scheduler and its blocks, with a pool whose slots hold a description of what was computed for them."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from msa_core.engine.block_pool import BlockManager
from msa_core.engine.kv_cache_manager import Copy, Fill, Residency, SwapOut
from msa_core.engine.scheduler import Limits, Scheduler
from msa_core.engine.sequence import Finish, Sequence, State
from msa_core.errors import InvalidArgument
from msa_core.kv.block_keys import BlockKeys
from msa_core.kv.keys import Chain
from msa_core.kv.retention import Session
from msa_core.sampling.params import Stopping

TOTAL, SIZE, DEPTH, ROUTER = 24, 2, 3, 1
PREFIX, MAX_CHUNKS, STOP = (7, 7), 3, 0


def new_sequence(prompt, room, bank="", **fields):
    chain, tokens = Chain(bank), [*PREFIX, *prompt]
    chain.extend(tokens, 0)
    keys = BlockKeys(chain, len(PREFIX), len(tokens), DEPTH, [ROUTER])
    context = [len(tokens) + MAX_CHUNKS * (layer == ROUTER) for layer in range(DEPTH)]
    return Sequence(context, room, Stopping(room, frozenset([STOP])), keys, **fields)


class Simulation:
    """Plays the engine, the pool and the prefill node. Passage n has n chunks."""

    def __init__(self, swap_blocks=0, **limits):
        self.scheduler = Scheduler(Residency(BlockManager(TOTAL, SIZE), swap_blocks), Limits(**limits))
        self.blocks, self.residency = self.scheduler.blocks, self.scheduler.residency
        self.pool, self.host, self.sizes, self.live, self.in_flight = {}, {}, {}, {}, []

    def add(self, prompt, room, passage=1, given=False, bank="", **fields):
        sequence = new_sequence(prompt, room, bank, **fields)
        if given:
            sequence.keys.select({ROUTER: [passage]}, self.sizes.get)
        self.scheduler.add(sequence)
        self.live[sequence] = (bank, prompt, passage)
        self.scheduler.admit()
        return sequence

    def slots(self, sequence, layer, count, draft=()):
        """What the layer must hold with `count` tokens after the prompt."""
        bank, prompt, passage = self.live[sequence]
        tokens = (*PREFIX, *prompt, *sequence.tokens[:count], *draft)
        own = [
            (bank, layer, tokens[:end], passage if layer > ROUTER and end > len(PREFIX) else None)
            for end in range(1, len(tokens) + 1)
        ]
        chunks = [(bank, passage, chunk) for chunk in range(passage * (layer == ROUTER))]
        return own[: len(PREFIX)] + chunks + own[len(PREFIX) :]

    def supply(self, sequence):
        for layer in range(DEPTH):
            lacked = self.slots(sequence, layer, sequence.computed)[sequence.published[layer] * SIZE :]
            assert lacked
            self.scheduler.received(sequence, layer, len(lacked), lacked)
        sequence.keys.select({ROUTER: [self.live[sequence][2]]}, self.sizes.get)
        self.sizes |= sequence.keys.measure(sequence.context)
        self.scheduler.arrived(sequence)
        if not sequence.tokens:
            sequence.append(1)

    def begin_step(self, draft=()):
        self.scheduler.make_way()
        batch = self.scheduler.schedule()
        self.in_flight = self.scheduler.extend(batch, [list(draft)] * len(batch))
        for transfer in self.residency.transfers:
            self.carry_out(transfer)
        self.residency.transfers = []
        for work in self.in_flight:
            for layer, (context, table) in enumerate(zip(work.context, work.tables, strict=True)):
                slots = self.slots(work.sequence, layer, work.start + len(work.token_ids), work.draft)
                for index, slot in enumerate(slots):
                    block = table[index // SIZE]
                    if index >= context + work.start:
                        assert self.blocks.references(block) == 1 and block not in self.blocks._keys
                        self.pool[block, index % SIZE] = slot
                    assert self.pool[block, index % SIZE] == slot

    def end_step(self, token):
        for work in self.in_flight:
            if not work.stale:
                accepted = 0
                while work.samples and not work.sequence.append(token) and work.draft[accepted:][:1] == [token]:
                    accepted += 1
                self.scheduler.computed(work, accepted)
        self.in_flight = []

    def step(self, token=1):
        for sequence in self.among(State.RECEIVING):
            self.supply(sequence)
        self.begin_step()
        batch = self.in_flight
        self.end_step(token)
        return batch

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.live[sequence]
        self.scheduler.admit()

    def among(self, *states):
        return [sequence for sequence in self.live if sequence.state in states]

    def carry_out(self, transfer):
        def content(block):
            return [self.pool.get((block, slot)) for slot in range(SIZE)]

        def write(blocks, slots):
            self.pool |= {(blocks[index // SIZE], index % SIZE): slot for index, slot in enumerate(slots)}

        if isinstance(transfer, Fill):
            write(transfer.blocks, transfer.kv)
        elif isinstance(transfer, Copy):
            write([transfer.target], content(transfer.source))
        elif isinstance(transfer, SwapOut):
            self.host[transfer.sequence] = list(map(content, transfer.blocks))
        else:
            saved = self.host.pop(transfer.sequence)
            write(transfer.blocks, [slot for place in transfer.places for slot in saved[place]])


tokens = st.lists(st.integers(1, 2), min_size=1, max_size=5)
SEEN = Counter()


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        swap=st.sampled_from([0, 12, 100]), budget=st.integers(1, 8), mark=st.integers(0, 3), first=st.booleans()
    )
    def start(self, swap, budget, mark, first):
        self.swap, self.budget = swap, budget
        self.run = Simulation(swap, step_tokens=budget, sequences=4, watermark=mark, prefill_first=first)

    def pick(self, data, sequences):
        return data.draw(st.sampled_from(sequences)) if sequences else None

    @rule(
        prompt=tokens,
        room=st.integers(1, 20),
        passage=st.integers(1, MAX_CHUNKS),
        given=st.booleans(),
        bank=st.sampled_from("aab"),
        priority=st.integers(0, 2),
        session=st.sampled_from([None, Session("s", 1e9), Session("t", 1e9)]),
    )
    def add(self, **request):
        self.run.add(**request, rank=request["priority"])

    @rule(data=st.data())
    def receive(self, data):
        if sequence := self.pick(data, self.run.among(State.RECEIVING)):
            self.run.supply(sequence)

    @rule(token=st.sampled_from([STOP, 1, 1, 2, 2]), steps=st.integers(1, 4), draft=st.just([]) | tokens)
    def step(self, token, steps, draft):
        """The last is left in flight, under whatever comes next."""
        for _ in range(steps):
            self.run.end_step(token)
            self.run.begin_step(draft)
            assert sum(len(work.token_ids + work.draft) for work in self.run.in_flight) <= self.budget

    @rule(data=st.data(), appended=tokens)
    def rewind(self, data, appended):
        begun = [s for s in self.run.among(State.RESIDENT, State.SWAPPED, State.ABSENT) if s.tokens]
        if sequence := self.pick(data, begun):
            self.run.scheduler.rewind(sequence, data.draw(st.integers(0, len(sequence.tokens))), appended, Stopping(9))

    @rule(data=st.data(), appended=st.just([]) | tokens)
    def fork(self, data, appended):
        if parent := self.pick(data, list(self.run.live)):
            bank, prompt, _ = self.run.live[parent]
            own = parent.tokens[: data.draw(st.integers(0, len(parent.tokens)))] + appended
            if self.run.scheduler.fork(parent, child := new_sequence(prompt, 20, bank, tokens=own)):
                self.run.live[child] = self.run.live[parent]
                SEEN["forks"] += 1
                if not own:
                    child.append(2)

    @rule(data=st.data())
    def abort_or_free(self, data):
        if sequence := self.pick(data, list(self.run.live)):
            self.run.remove(sequence)

    @rule(everything=st.booleans())
    def evict(self, everything):
        blocks = self.run.blocks
        blocks.reset() if everything else blocks.forget(blocks.retention.end("s") or ())

    @invariant()
    def blocks_are_conserved(self):
        blocks = self.run.blocks
        held = Counter(block for sequence in self.run.live for table in sequence.tables for block in table)
        assert held == Counter({block: blocks.references(block) for block in range(TOTAL)})
        idle = [block for block in blocks._keys if not held[block]]
        assert sorted([*held, *idle, *blocks._empty]) == list(range(TOTAL)) and blocks.in_use == len(held)

    def teardown(self):
        """Every request ends, even though no caller ever removes a finished one."""
        if not hasattr(self, "run"):
            return
        run = self.run
        run.end_step(1)
        for _ in range(40 * len(run.live)):
            run.step()
        assert all(sequence.finished for sequence in run.live)
        for sequence in list(run.live):
            run.remove(sequence)
        run.step()
        assert (run.blocks.in_use, run.residency.swap_free, run.host) == (0, self.swap, {})
        SEEN.update(vars(run.residency.counters))


def test_any_history_conserves_blocks_writes_none_that_is_shared_and_ends_every_request():
    run_state_machine_as_test(SchedulerMachine, settings=settings(max_examples=200, stateful_step_count=40))
    assert all(SEEN[name] for name in ("forks", "swaps", "recomputes", "copied_blocks", "prefix_cache_hits"))


def test_admission_answers_now_later_or_never():
    run = Simulation(watermark=3)
    now, later, small = run.add([1] * 4, 4), run.add([2] * 4, 4), run.add([1], 4)
    assert [s.state for s in (now, later, small)] == [State.RECEIVING, State.ABSENT, State.ABSENT]
    with pytest.raises(InvalidArgument, match=r"106 tokens.*holds 16"):
        run.add([1] * 100, 5)
    run.supply(now)  # It gives back a block of what was reserved for memory, and now only the watermark is in the way.
    assert not run.scheduler.admit() and run.blocks.free == run.residency.needed(later, 1) - 1
    run.remove(now)
    assert later.state is State.RECEIVING


def test_the_watermark_is_left_free_unless_the_pool_is_idle():
    for watermark, admitted in ((0, 2), (9, 1), (TOTAL, 1)):
        run = Simulation(watermark=watermark)
        run.add([1], 4, bank="a"), run.add([1], 4, bank="b")
        assert len(run.scheduler.admitted) == admitted


def test_generation_ends_where_a_small_pool_does():
    run = Simulation()
    sequence = run.add([1] * 10, 500)
    run.supply(sequence)
    assert [sequence.append(1) for _ in range(2)] == [None, Finish.LENGTH]


def test_a_waiting_request_preempts_one_of_lower_priority_and_no_other():
    run = Simulation()
    low, peer = run.add([1] * 8, 4, rank=5, priority=1), run.add([2] * 8, 4, rank=1, priority=1)
    assert [work.sequence for work in run.step()] == [low]
    run.remove(peer)
    high = run.add([2] * 8, 4, rank=0)
    run.step()
    assert [work.sequence for work in run.step()] == [high] and low.state is State.ABSENT


@pytest.mark.parametrize(("prefill_first", "shares"), [(False, [1, 2]), (True, [3])])
def test_appended_tokens_are_chunked_to_the_budget(prefill_first, shares):
    run = Simulation(step_tokens=3, prefill_first=prefill_first)
    run.add([1], 9)
    second = run.add([1], 9)
    run.step()
    run.scheduler.rewind(second, 0, [2] * 4, Stopping(1))
    batch = run.step()
    assert [len(work.token_ids) for work in batch] == shares and not batch[-1].samples
