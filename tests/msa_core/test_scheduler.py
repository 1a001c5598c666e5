"""The scheduler, its blocks and its inputs, on a simulated device that shows any wrong slot in the next token."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from msa_core.engine.sequence import Finish, Status
from msa_core.errors import InvalidArgument
from msa_core.kv.retention import Session
from msa_core.sampling.params import Stopping
from tests.support.simulation import BLOCKS, MAX_CHUNKS, SIZE, Simulation

tokens = st.lists(st.integers(1, 2), min_size=1, max_size=5)
SEEN = Counter()


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        swap=st.sampled_from([0, 6, 100]),
        budget=st.integers(1, 12),
        mark=st.integers(0, 2),
        patience=st.sampled_from([-1, 1]),
        remote=st.booleans(),
        graphs=st.booleans(),
    )
    def start(self, swap, budget, mark, patience, remote, graphs):
        self.swap, self.budget, self.remote = swap, budget, remote
        self.run = Simulation(swap, 4, graphs, step_tokens=budget, watermark=mark, decode_patience=patience)

    def pick(self, data, sequences):
        return data.draw(st.sampled_from(sequences)) if sequences else None

    @rule(
        prompt=tokens,
        room=st.integers(1, 20),
        passage=st.integers(1, MAX_CHUNKS),
        given=st.booleans(),
        bank=st.sampled_from("aab"),
        priority=st.integers(0, 2),
        callers=st.sampled_from([[0], [0], [1], [0] * 5]),
        session=st.sampled_from([None, Session("s", 1e9), Session("t", 1e9)]),
    )
    def add(self, callers, **request):
        for caller in callers:
            self.run.add(**request, rank=request["priority"], remote=self.remote, caller=caller)

    @rule(data=st.data(), with_token=st.booleans())
    def supply(self, data, with_token):
        if sequence := self.pick(data, self.run.among(Status.RECEIVING, Status.ROUTING)):
            self.run.supply(sequence, with_token)

    @rule(steps=st.integers(1, 6), draft=st.just([]) | tokens, supplied=st.booleans())
    def step(self, steps, draft, supplied):
        """The last is left in flight, under whatever comes next."""
        for _ in range(steps):
            for sequence in self.run.among(Status.RECEIVING, Status.ROUTING) if supplied else ():
                self.run.supply(sequence)
            runs = self.run.launch(draft)
            assert sum(run.count + len(run.draft) for run in runs) <= self.budget
            SEEN["surplus"] += any(sequence.surplus for sequence in self.run.live)
            SEEN["overlapped"] += any(
                run.sequence.pending and run.start >= len(run.sequence.tokens) - 1 for run in runs
            )

    @rule(data=st.data(), appended=tokens)
    def rewind(self, data, appended):
        if sequence := self.pick(data, [s for s in self.run.live if s.has_output]):
            keep = data.draw(st.integers(0, len(sequence.tokens) - sequence.prompt.length))
            self.run.scheduler.rewind(sequence, keep, appended, Stopping(9))

    @rule(data=st.data(), appended=st.just([]) | tokens, steps=st.sampled_from([0, 6]))
    def fork(self, data, appended, steps):
        """Steps before it make it likely that some parent can be forked."""
        self.step(steps, [], supplied=True)
        if parent := self.pick(data, list(self.run.live)):
            bank, passage = self.run.live[parent]
            prompt, output = parent.tokens[3 : parent.prompt.length], parent.tokens[parent.prompt.length :]
            own = output[: data.draw(st.integers(0, len(output)))] + appended
            child, about = self.run.new(prompt, 20, passage, True, bank, own, remote=self.remote)
            if self.run.scheduler.fork(parent, child):
                self.run.live[child] = about
                SEEN["forks"] += 1

    @rule(data=st.data())
    def abort_or_free(self, data):
        if sequence := self.pick(data, list(self.run.live)):
            self.run.remove(sequence)

    @rule(everything=st.booleans())
    def evict(self, everything):
        self.run.pool.reset() if everything else self.run.pool.end_session("s")

    @invariant()
    def blocks_and_rows_are_conserved(self):
        pool, tables = self.run.pool, [sequence.table for sequence in self.run.live if sequence.table]
        held = Counter(block for table in tables for block in table.memory_blocks + table.token_blocks)
        assert held == Counter({block: pool.references(block) for block in range(BLOCKS)})
        idle = [block for block in pool._keys if not held[block]]
        assert sorted([*held, *idle, *pool._empty]) == list(range(BLOCKS)) and pool.in_use == len(held)
        assert sorted([*(table.row for table in tables), *self.run.kv._free_rows]) == [0, 1, 2, 3]

    def teardown(self):
        """Every request ends, even though no caller ever removes a finished one."""
        if not hasattr(self, "run"):
            return
        run = self.run
        for _ in range(100 * len(run.live)):
            if not all(sequence.finished for sequence in run.live):
                run.step()
        assert all(sequence.finished for sequence in run.live)
        for sequence in list(run.live):
            run.remove(sequence)
        run.step()
        assert (run.pool.in_use, run.kv.swap_free, run.device.swapped) == (0, self.swap, {})
        SEEN.update(vars(run.counters))


def test_any_history_samples_as_without_a_cache_conserves_blocks_and_ends_every_request():
    run_state_machine_as_test(SchedulerMachine, settings=settings(max_examples=200, stateful_step_count=40))
    assert all(
        SEEN[name]
        for name in ("forks", "swaps", "recomputes", "copied_blocks", "prefix_cache_hits", "overlapped", "surplus")
    )


def endless(run, prompt, **fields):
    """One that has had its first token."""
    sequence = run.add(prompt, 50, **fields)
    sequence.stopping = Stopping(50)
    while not sequence.has_output:
        run.step()
    return sequence


def test_admission_answers_now_later_or_never():
    run = Simulation(watermark=2)
    now, later, small = (run.add([1] * n, 4, bank=bank, remote=True) for bank, n in zip("abc", (5, 5, 1), strict=True))
    assert [s.status for s in (now, later, small)] == [Status.RECEIVING, Status.WAITING, Status.WAITING]
    with pytest.raises(InvalidArgument, match=r"108 tokens.*holds 24"):
        run.add([1] * 100, 5)
    run.supply(now)  # It gives back a block of what was reserved for memory, and now only the watermark is in the way.
    assert not run.scheduler.admit() and run.pool.free == 7
    run.remove(now)
    assert later.status is Status.RECEIVING


def test_the_watermark_is_left_free_unless_the_pool_is_idle():
    for watermark, admitted in ((0, 2), (5, 1), (BLOCKS, 1)):
        run = Simulation(watermark=watermark)
        run.add([1], 4, bank="a"), run.add([1], 4, bank="b")
        assert len(run.scheduler.admitted) == admitted


def test_no_more_sequences_run_than_the_batch_limit():
    run = Simulation(max_sequences=2)
    sequences = [run.add([1], 4, bank=bank) for bank in "abc"]
    assert run.scheduler.admitted == sequences[:2] and run.pool.free >= 4


def test_generation_ends_where_a_small_pool_does():
    sequence = endless(Simulation(), [1] * 16, remote=True)
    assert len(sequence.tokens) == 21 and sequence.append(1) is Finish.LENGTH


def test_a_waiting_request_preempts_one_of_lower_priority_and_no_other():
    run = Simulation()
    low = endless(run, [1] * 8, rank=5, priority=1, remote=True)
    peer = run.add([2] * 8, 4, rank=1, priority=1, remote=True)
    assert [each.sequence for each in run.step()] == [low]
    run.remove(peer)
    high = run.add([2] * 8, 4, rank=0, remote=True)
    run.step()
    assert (high.status, low.status) == (Status.RECEIVING, Status.WAITING)


def test_a_prompt_keeps_its_blocks_until_its_first_token_has_been_read():
    run = Simulation()
    low = run.add([1] * 12, 4, given=True, rank=5, priority=1)
    while not low.pending:
        for sequence in run.among(Status.ROUTING):
            run.supply(sequence)
        run.launch()
    run.add([2] * 12, 4, rank=0)
    run.launch()
    assert low.has_output


@pytest.mark.parametrize("shared", [1, 2, 3])
def test_a_parent_that_goes_on_copies_the_block_that_it_shares_with_a_fork(shared):
    run = Simulation(step_tokens=1)
    parent = endless(run, [1, 2], given=True)
    while len(parent.tokens) < parent.prompt.length + shared:
        run.step()
    child, about = run.new([1, 2], 4, given=True, appended=parent.tokens[parent.prompt.length :], rank=1)
    assert run.scheduler.fork(parent, child)
    run.live[child] = about
    run.step()
    assert run.counters.copied_blocks == (len(parent.tokens) - 2) % SIZE


def test_blocks_after_a_rewind_are_cached_under_their_new_tokens():
    run = Simulation()
    sequence = endless(run, [1], given=True)
    for _ in range(5):
        run.step()
    run.scheduler.rewind(sequence, 0, [5, 6, 5, 6, 5], Stopping(1))
    run.step()
    run.remove(sequence)
    again = run.add([1], 20, given=True, appended=[5, 6, 5, 6, 5])
    run.step()
    assert again.cached == 8


def test_others_compute_while_a_prompt_waits_for_the_shards():
    run = Simulation()
    answer, waiting = endless(run, [1], bank="a"), run.add([2], 4, bank="b")
    assert {each.sequence for each in run.launch()} == {answer, waiting} and waiting.status is Status.ROUTING
    other = run.add([2], 4, bank="c")
    assert {each.sequence for each in run.launch()} == {answer, other}


def test_prompts_of_different_banks_share_a_forward_pass():
    run = Simulation()
    run.add([1], 4, bank="a"), run.add([2], 4, bank="b")
    assert [(batch.layers, len(batch.runs)) for batch in run.scheduler.schedule()] == [(range(1), 2)]


def test_a_prompt_is_admitted_late_enough_to_find_what_the_one_before_it_cached():
    run = Simulation(step_tokens=6)
    _, second = run.add([1] * 3, 1), run.add([1] * 3, 1)
    assert second.status is Status.WAITING
    run.launch(), run.launch()
    assert second.cached_lower == 4


@pytest.mark.parametrize(("patience", "now", "shares"), [(-1, 0, [1, 2]), (1, 0.5, [3]), (1, 1.5, [1, 2])])
def test_a_prompt_is_chunked_to_the_budget_and_goes_before_answers_only_for_a_while(patience, now, shares):
    run = Simulation(step_tokens=3, decode_patience=patience)
    endless(run, [1], bank="a")
    run.add([2] * 4, 9, bank="b")
    runs = run.step(now)
    assert [each.count for each in runs] == shares and not runs[-1].completes


def test_a_steady_step_uploads_a_table_entry_only_when_a_sequence_takes_a_block():
    run = Simulation()
    endless(run, [1])
    run.step()
    entries, forward = [], run.device.forward
    run.device.forward = lambda inputs: entries.append(len(inputs.edges.table_places)) or forward(inputs)
    for _ in range(6):
        run.step()
    assert sorted(entries) == [0, 0, 0, 1, 1, 1]


def test_after_running_out_of_memory_steps_are_smaller_for_a_while():
    run = Simulation(step_tokens=512)
    run.scheduler.shrink_steps(400)
    budgets = [run.scheduler.schedule() or run.scheduler.step_tokens for _ in range(400)]
    assert budgets[0] == 201 and budgets[-1] == 512
