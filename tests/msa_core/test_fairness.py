"""Callers take turns: in a queue, and in an engine's steps."""

import asyncio

import pytest

from msa_core.engine.sequence import Status
from msa_core.runtime.fairness import FairQueue
from msa_core.runtime.tasks import cancel
from tests.support.simulation import Simulation


async def test_a_queue_goes_round_its_callers_and_loses_no_slot_to_a_cancellation():
    queue, order = FairQueue(1), []

    async def work(caller):
        async with queue.turn(caller):
            order.append(caller)
            await asyncio.sleep(0)

    tasks = [asyncio.create_task(work(caller)) for caller in "aaaaabxbc"]
    await asyncio.sleep(0)
    await cancel(tasks.pop(6))
    await asyncio.gather(*tasks)
    assert "".join(order) == "abcabaaa"

    async with queue.turn("a"):
        granted = asyncio.create_task(work("x"))
        await asyncio.sleep(0)
    await cancel(granted)
    await asyncio.wait_for(work("z"), 1)


def crowded(**config):
    run = Simulation(max_sequences=3, **config)
    return run, [run.add([1], 20, given=True, bank=str(rank), rank=rank, caller=1) for rank in range(9)]


def test_a_light_caller_goes_before_a_heavy_ones_surplus_and_the_heavy_one_still_advances():
    run, heavy = crowded(free_tokens=0)
    while not heavy[1].has_output:
        run.step()
    light = run.add([2], 4, given=True, rank=99, caller=2)
    before = len(heavy[0].tokens)
    while not light.finished:
        runs = run.step()
        taken = [sum(each.count for each in runs if each.sequence.caller == caller) for caller in (1, 2)]
        assert taken[0] <= taken[1] or light.status is Status.WAITING
    assert all(sequence.status is Status.WAITING for sequence in heavy[3:]) and len(heavy[0].tokens) > before


def test_callers_with_about_as_many_requests_are_served_in_order():
    run, first = crowded()
    second = [run.add([2], 4, given=True, rank=99, caller=2) for _ in range(3)]
    run.step()
    assert run.scheduler.waiting[-3:] == second and not any(sequence.surplus for sequence in first)


@pytest.mark.parametrize("rows", [1, 2], ids=["for its row", "beside it"])
def test_a_light_caller_doesnt_wait_for_a_heavy_ones_prompt_to_crawl(rows):
    run = Simulation(max_sequences=rows, step_tokens=4, free_tokens=1)
    first, *_ = (run.add([1] * 3, 2, given=True, bank=str(rank), rank=rank, caller=1) for rank in range(5))
    light = run.add([2], 2, given=True, rank=99, caller=2)
    runs = run.step()
    assert next((each.sequence, each.count) for each in runs) == (
        (first, 4) if rows == 1 else (light, len(light.tokens))
    )
