"""An ordinary checkpoint's banks: their encoders, their terms, and what their answers read."""

import shutil

import pytest
import torch
import transformers

from msa_core.checkpoint.encoder_files import EncoderFiles
from msa_core.errors import InvalidArgument, Mismatch, NotFound, PermissionDenied, Unsupported
from msa_core.models.encoders import SentenceEncoder
from msa_core.proto import api
from msa_server.client.connection import connect
from msa_server.launcher.defaults import stored_model
from msa_server.launcher.layout import catalog_file
from prefill_node import handoff
from tests.support import tiny
from tests.support.cluster import (
    ask,
    bank_status,
    compact,
    delete,
    generate,
    put,
    reindex,
    restore,
    scores,
    search,
    snapshot,
    start_cluster,
)

SHORT = {"max_tokens": 4}
QUESTION = "Who built the Tarn bridge?"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.ordinary(tmp_path_factory.mktemp("ordinary") / "model")


@pytest.fixture(scope="module")
async def adapted(model, tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("adapted"), model, shards=2, prefill=2, corpus=tiny.CORPUS) as own:
        yield own


async def test_the_best_passages_are_cited_and_injected(adapted):
    best = [hit.number for hit in await search(adapted.api, tiny.CORPUS[27], limit=2)]
    answer = await ask(adapted.api, tiny.CORPUS[27], routing={"top_k": 2}, stopping=SHORT)
    assert [citation.number for citation in answer.citations] == best and best[0] == 27
    assert all(citation.text in answer.transcript for citation in answer.citations)


async def test_given_selections_and_the_injection_cap_decide_what_is_read(adapted):
    routing = {"selections": {"numbers": [39, 3, 4]}}
    answer = await ask(adapted.api, "q", routing=routing, max_injected_tokens=30, stopping=SHORT)
    assert [citation.number for citation in answer.citations] == [3, 4]
    assert answer.notices[0] == "only 2 of the 3 best passages fit the prompt"


async def test_there_is_no_memory_to_attend_to_and_no_gap_in_the_positions(adapted, monkeypatch):
    prompts, read = [], handoff.read_request
    monkeypatch.setattr(handoff, "read_request", lambda prompt, *rest: prompts.append(prompt) or read(prompt, *rest))
    await ask(adapted.api, "comet", stopping=SHORT)
    [prompt] = prompts
    assert prompt.first_position == len(prompt.prefix_ids) and not prompt.HasField("memory")
    with pytest.raises(InvalidArgument, match="no pooled K/V"):
        await generate(adapted.api, text="q", memory={})


async def test_scores_depend_on_neither_the_shards_nor_what_was_deleted(adapted, model, tmp_path):
    expected = pytest.approx(await scores(adapted.api, QUESTION), abs=1e-4)
    async with start_cluster(tmp_path, model, shards=3, replicas=2, corpus=tiny.CORPUS) as cluster:
        await put(cluster.api, {"extra": "Tarn bridge " * 9})
        assert await scores(cluster.api, QUESTION) != expected
        await delete(cluster.api, "extra")
        assert await scores(cluster.api, QUESTION) == expected
        await compact(cluster.api)
        await cluster.api.drain_shard(api.DrainShardRequest(shard=0))
        assert await scores(cluster.api, QUESTION) == expected
    shutil.rmtree(tmp_path / "memory/replica-0")
    async with start_cluster(tmp_path, model, shards=None) as cluster:
        await cluster.gateway.await_shards()
        assert await scores(cluster.api, QUESTION) == expected


async def test_what_a_filter_hides_changes_no_score(adapted):
    texts = {n: (text, {"open": n < 30}) for n, text in enumerate(tiny.CORPUS)}
    await put(adapted.api, texts, "filtered")
    await put(adapted.api, tiny.CORPUS[:30], "part")
    expected = pytest.approx(await scores(adapted.api, QUESTION, bank="part"), abs=1e-4)
    assert await scores(adapted.api, QUESTION, bank="filtered", filter={"open": True}) == expected


async def test_without_an_encoder_terms_alone_route(adapted):
    await put(
        adapted.api, ["Cafés were closing.", "Ключи от подвала.", "地下室的钥匙", "... !", ""], "terms", encoder="none"
    )
    for number, question in enumerate(["CAFE closed", "ключ", "钥匙"]):
        assert [hit.number for hit in await search(adapted.api, question, bank="terms")] == [number]
    assert (await ask(adapted.api, "zebra", bank="terms")).finish_reason == api.FINISH_REASON_NOTHING_RELEVANT


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"router_layers": [1]}, InvalidArgument, "router_layers"),
        ({"cosine": False}, InvalidArgument, "cosine"),
        ({"encoder": ""}, InvalidArgument, "encoder takes"),
        ({"encoder": "./nowhere"}, NotFound, "no model folder"),
        ({"reranker": str(tiny.ENCODER)}, Unsupported, "can't rerank"),
        ({"english_reranker": str(tiny.ENCODER)}, InvalidArgument, "needs a reranker"),
    ],
)
async def test_impossible_settings_are_refused_before_anything_is_stored(adapted, settings, error, cause):
    with pytest.raises(error, match=cause):
        await put(adapted.api, ["a"], "impossible", **settings)
    assert "impossible" not in [bank.name for bank in (await adapted.api.status(api.StatusRequest())).banks]


async def test_a_bank_keeps_its_models_and_notices_when_one_has_changed(model, tmp_path):
    encoder = shutil.copytree(tiny.ENCODER, tmp_path / "encoder")
    async with start_cluster(tmp_path, model, grpc=False) as cluster:
        empty = await ask(cluster.api, "q", stopping=SHORT)
        assert empty.notices == ["the bank 'default' is empty"] and not empty.citations
        await put(cluster.api, tiny.CORPUS, encoder=str(encoder))
        before, saved = await search(cluster.api, "comet"), await snapshot(cluster.api)
    assert stored_model(catalog_file(tmp_path)) == model.name and not stored_model(tmp_path / "missing")
    async with start_cluster(tmp_path, model, grpc=False, gateway={"encoders": {"encoder": "./gone"}}) as cluster:
        await put(cluster.api, tiny.CORPUS)
        assert await search(cluster.api, "comet") == before

    (encoder / "config.json").write_text((encoder / "config.json").read_text() + "\n")
    async with start_cluster(tmp_path, model, grpc=False) as cluster:
        for call in (search(cluster.api, "comet"), restore(cluster.api, saved, name="copy")):
            with pytest.raises(Mismatch, match="has changed"):
                await call
        old = await bank_status(cluster.api)
        assert (await reindex(cluster.api)).router != old.router
        assert [hit.id for hit in await search(cluster.api, "comet")] == [hit.id for hit in before]


async def test_only_an_operator_can_name_a_new_model(model, tmp_path):
    async def key(client, name, bank):
        grants = [api.Grant(bank=bank, scope=api.SCOPE_ADMIN)]
        return (await client.create_key(api.CreateKeyRequest(key=api.Key(name=name, grants=grants)))).secret

    other = str(shutil.copytree(tiny.ENCODER, tmp_path / "encoder"))
    async with (
        start_cluster(tmp_path, model) as cluster,
        connect(cluster.address, await key(cluster.api, "root", "*")) as root,
        connect(cluster.address, await key(root, "ann", "own")) as ann,
    ):
        await put(root, ["a"], "gone", encoder=other)
        saved = await snapshot(root, "gone")
        await root.delete_bank(api.DeleteBankRequest(name="gone"))
        with pytest.raises(PermissionDenied, match="naming a model"):
            await put(ann, ["a"], "own", encoder=other)
        await put(ann, ["a"], "own")
        for call in (reindex(ann, name="own", settings={"encoder": other}), restore(ann, saved, name="own")):
            with pytest.raises(PermissionDenied, match="naming a model"):
                await call
        await put(root, ["a"], "first", encoder=other)
        assert (await reindex(ann, name="own", settings={"encoder": other})).settings.encoder == other


@pytest.mark.parametrize(("mode", "position"), [("cls_token", 0), ("lasttoken", -1), ("mean_tokens", None)])
def test_an_encoder_pools_as_its_files_say_whatever_shares_its_batch(mode, position, tmp_path):
    folder = shutil.copytree(tiny.ENCODER, tmp_path / "encoder")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(f'{{"pooling_mode_{mode}": true}}')
    encoder = SentenceEncoder(EncoderFiles.open(str(folder)), torch.device("cpu"))
    [batch] = encoder.texts(["a longer text, which pads the other", "a [SEP]"])
    assert batch.indices == [1, 0] and batch.rows[0].tokens.count("[SEP]") == 1
    [states] = transformers.AutoModel.from_pretrained(folder)(torch.tensor([batch.rows[0].ids])).last_hidden_state
    expected = states.mean(0) if position is None else states[position]
    torch.testing.assert_close(encoder.vectors(batch)[0], expected / expected.norm())


def test_a_text_longer_than_the_encoder_reads_has_a_row_for_each_window():
    files = EncoderFiles.open(str(tiny.ENCODER))
    batches = SentenceEncoder(files, torch.device("cpu")).texts(["a " * 3 * files.max_tokens])
    assert sum(row.tokens.count("a") for batch in batches for row in batch.rows) == 3 * files.max_tokens
