"""Random histories of a bank against a dictionary."""

import asyncio
import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from memory_node.storage import compaction
from msa_core.proto import api
from msa_server.gateway.catalog import moving
from msa_server.gateway.indexing import rounds
from msa_server.metadata import plain
from tests.support import tiny
from tests.support.cluster import (
    bank_status,
    compact,
    delete,
    eventually,
    listed,
    put,
    restore,
    search,
    snapshot,
    start_cluster,
)
from tests.support.segments import assert_agree

contents = st.tuples(
    st.sampled_from([0, 1, 5, 22]).map(tiny.CORPUS.__getitem__), st.fixed_dictionaries({"n": st.integers(0, 1)})
)


class BankMachine(RuleBasedStateMachine):
    def __init__(self, model, catalog):
        super().__init__()
        self.model, self.catalog, self.folder = model, catalog, tempfile.TemporaryDirectory()
        self.runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.data, self.stack, self.run = Path(self.folder.name), contextlib.AsyncExitStack(), self.runner.run
        self.documents, self.shards = {}, {0}
        # What each number has ever been: its document, its text and its score.
        self.numbers = {}

    @initialize()
    def start(self):
        self.restart(replicas=2)
        self.run(put(self.api, {}, passage_tokens=32))

    @rule(
        batch=st.dictionaries(st.sampled_from("abcdefgh"), contents, min_size=1, max_size=5), background=st.booleans()
    )
    def put_or_replace(self, batch, background):
        outcome = self.run(put(self.api, batch, background=background))
        assert outcome.added == len(batch.keys() - self.documents.keys())
        assert outcome.unchanged == sum(self.documents.get(id) == content for id, content in batch.items())
        self.documents |= batch

    @precondition(lambda self: self.documents)
    @rule(data=st.data())
    def delete(self, data):
        ids = data.draw(st.lists(st.sampled_from(sorted(self.documents)), min_size=1, max_size=3, unique=True))
        self.run(delete(self.api, *ids))
        self.documents = {id: content for id, content in self.documents.items() if id not in ids}

    @rule()
    def compact(self):
        self.run(compact(self.api))

    @rule(replicas=st.integers(1, 2))
    def restart(self, replicas):
        """With one replica the other is away, and is behind when it returns."""
        self.run(self.stack.aclose())
        starting = start_cluster(
            self.data, self.model, catalog=self.catalog, shards=None, replicas=replicas, grpc=False, kv_tokens=256
        )
        self.cluster = self.run(self.stack.enter_async_context(starting))
        self.api = self.cluster.api

    @precondition(lambda self: len(self.shards) < 3)
    @rule(background=st.booleans())
    def add_shard(self, background):
        self.shards.add(self.run(self.api.add_shard(api.AddShardRequest(background=background))).shard.shard)

    @precondition(lambda self: len(self.shards) > 1)
    @rule(data=st.data(), background=st.booleans())
    def drain_shard(self, data, background):
        shard = data.draw(st.sampled_from(sorted(self.shards)))
        self.run(self.api.drain_shard(api.DrainShardRequest(shard=shard, background=background)))
        self.shards.remove(shard)

    @precondition(lambda self: self.documents)
    @rule()
    def restore_a_snapshot(self):
        self.run(restore(self.api, self.run(snapshot(self.api)), replace=True))

    @invariant()
    def it_holds_what_the_model_does(self):
        self.run(put(self.api, {}))
        texts = {id: text for id, (text, _) in self.documents.items()}
        hits = sorted(self.run(search(self.api, "q", limit=1000)), key=lambda hit: hit.number)
        assert self.run(listed(self.api)) == texts
        assert {id: "".join(hit.text for hit in hits if hit.id == id) for id in {hit.id for hit in hits}} == texts
        for hit in hits:
            first_seen = self.numbers.setdefault(hit.number, (hit.id, hit.text, hit.score))
            assert (hit.id, hit.text, pytest.approx(hit.score, abs=1e-3)) == first_seen
            assert plain(hit.metadata) == self.documents[hit.id][1]
        filtered = self.run(search(self.api, "q", limit=1000, filter={"n": 1}))
        assert {hit.id for hit in filtered} == {id for id, (_, labels) in self.documents.items() if labels["n"]}
        status = self.run(bank_status(self.api))
        assert (status.documents, status.passages, status.problem) == (len(texts), len(hits), "")
        self.live = {hit.number for hit in hits}

    def teardown(self):
        async def settled():
            status = await self.api.status(api.StatusRequest())
            still = all(shard.state in (api.SHARD_STATE_ACTIVE, api.SHARD_STATE_DRAINED) for shard in status.shards)
            await compact(self.api)
            return still and sum(n.chunks for n in status.nodes) == 2 * sum(shard.chunks for shard in status.shards)

        with self.folder, self.runner:
            try:
                self.restart(replicas=2)
                self.run(eventually(settled))
                self.it_holds_what_the_model_does()
                uuid = self.run(bank_status(self.api)).uuid
            finally:
                self.run(self.stack.aclose())
            copies = [[self.data / f"memory/replica-{r}/shard-{shard}/{uuid}" for shard in self.shards] for r in (0, 1)]
            assert_agree(copies, self.live)


@pytest.mark.parametrize("catalog", ["sqlite", pytest.param("postgresql", marks=pytest.mark.long)], indirect=True)
def test_any_history_of_writes_compactions_restarts_and_moves_matches_the_model(
    request, catalog, tmp_path, monkeypatch
):
    monkeypatch.setattr(compaction, "MIN_RUN", 3)
    monkeypatch.setattr(moving, "_BATCH_PASSAGES", 3)
    monkeypatch.setattr(rounds, "WATCHED_SECONDS", 0.005)
    new_catalog = request.getfixturevalue("postgres").new_database if catalog else lambda: None
    # With one router layer, a passage's score doesn't depend on the others.
    model = tiny.variant(tmp_path / "model", {"router_layer_idx": "2"})
    examples = int(os.environ.get("MODEL_EXAMPLES", "3"))
    run_state_machine_as_test(
        lambda: BankMachine(model, new_catalog()),
        settings=settings(max_examples=examples, stateful_step_count=25, phases=[Phase.generate]),
    )
