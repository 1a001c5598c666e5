"""The host seldom waits for the device. A failure lists the lines that made it wait."""

from dataclasses import replace

import pytest

from benchmarks.device.cluster import embedded_cluster
from benchmarks.device.decode_counts import GREEDY, PENALIZED, count_steps
from benchmarks.device.routing_counts import count_search
from benchmarks.device.workload import NARROW, ON_STAND_IN
from benchmarks.synthetic import documents
from memory_node.search.keys import Keys
from msa_core.proto import api
from tests.support.cluster import put

pytestmark = pytest.mark.stand_in

SHALLOW = replace(ON_STAND_IN, shape=replace(NARROW, layers=2), kv_tokens=16384)


@pytest.fixture(scope="module")
async def shallow():
    async with embedded_cluster(SHALLOW) as gateway:
        yield gateway


def assert_within(step, uploads):
    assert 0 < step.waits <= 1 and step.uploads <= uploads, str(step.totals)


@pytest.mark.parametrize("sampling", [GREEDY, PENALIZED], ids=["greedy", "penalized"])
@pytest.mark.parametrize("streams", [1, 5, 64])
async def test_a_decode_step_has_one_wait_and_two_uploads_whatever_the_batch(shallow, streams, sampling):
    assert_within(await count_steps(shallow, NARROW, streams, sampling=sampling), uploads=2)


async def test_a_grammars_masks_are_one_more_upload(shallow):
    endless = api.Decoding(regex="[a-z]{10000}")
    assert_within(await count_steps(shallow, NARROW, 5, sampling=PENALIZED, decoding=endless), uploads=3)


async def test_36_layers_with_memory_cost_no_more():
    async with embedded_cluster(ON_STAND_IN) as gateway:
        await put(gateway, [document.text for document in documents(4, words=30)])
        assert_within(await count_steps(gateway, NARROW, 2, sampling=PENALIZED, memory=api.Memory()), uploads=2)


@pytest.mark.parametrize("held", [Keys.full, Keys.rounded], ids=["full", "int8"])
def test_32_queries_over_100_tiles_wait_at_most_twice(held):
    counts = count_search(NARROW, held)
    assert 0 < counts.waits <= 2, str(counts)
