"""Keys, TLS, and what is refused before anything listens."""

import asyncio
import contextlib
import gzip
from dataclasses import replace

import pytest
from google.protobuf.message_factory import GetMessageClass

from msa_core.engine.executor import Executor
from msa_core.errors import Exhausted, InvalidArgument, MsaError, PermissionDenied, Unauthenticated, Unavailable
from msa_core.proto import api, node
from msa_core.rpc import channel as channel_module
from msa_core.rpc.peers import Peers
from msa_core.rpc.server import Server
from msa_core.rpc.services import python_name
from msa_core.rpc.tls import NODE_NAME, Tls, TlsFiles
from msa_core.runtime.tasks import stream_of
from msa_server import limits
from msa_server.client.connection import connect
from msa_server.files.corpus import Corpus
from msa_server.gateway.access.guard import Guard
from msa_server.gateway.access.keyring import Keyring
from msa_server.gateway.catalog import keys
from msa_server.gateway.monitoring import Monitor
from tests.support import tiny
from tests.support.certificates import issue
from tests.support.cluster import ask, eventually, generate, put, restore, search, snapshot, start_cluster
from tests.support.command import daemon, msa, msa_json

METHODS = {m.name: m for service in api.DESCRIPTOR.services_by_name.values() for m in service.methods}
ANY_KEY = {"ListBanks", "Status", "EvictSession", "Tokenize", "Detokenize", "ListUsage"}
READ = ANY_KEY | {"Ask", "BatchAsk", "Search", "Generate", "GetDocument", "ListDocuments", "Embed", "Rerank"}
WRITE = READ | {"PutDocuments", "DeleteDocuments", "Remember", "CreateBank"}
ADMIN = WRITE | {"DeleteBank", "CompactBank", "ReindexBank", "SnapshotBank", "RestoreBank"}


async def new_key(client, name, *grants, rate=0):
    grants = [api.Grant(scope=f"SCOPE_{scope.upper()}", bank=bank) for scope, bank in grants]
    return (await client.create_key(api.CreateKeyRequest(key={"name": name, "grants": grants, "rate": rate}))).secret


class Anything:
    """A gateway that does nothing."""

    def __getattr__(self, name):
        method = next(m for m in METHODS.values() if python_name(m) == name)
        response = GetMessageClass(method.output_type)()

        async def single(request):
            return (await anext(request) if method.client_streaming else None, response)[1]

        return (lambda _: stream_of([response])) if method.server_streaming else single


async def permitted(client, bank):
    """The calls on that bank that get through."""
    found = set()
    for name, method in METHODS.items():
        field = next((f for f in ("bank", "name") if f in method.input_type.fields_by_name), None)
        special = {"BatchAsk": {"requests": [{"bank": "a"}, {"bank": bank}]}, "Generate": {"memory": {"bank": bank}}}
        request = GetMessageClass(method.input_type)(**special.get(name, {field: bank} if field else {}))
        call = getattr(client, python_name(method))(stream_of([request]) if method.client_streaming else request)
        with contextlib.suppress(PermissionDenied, Unauthenticated):
            [_ async for _ in call] if method.server_streaming else await call
            found.add(name)
    return found


async def test_each_scope_opens_exactly_its_calls_on_its_banks(tmp_path, catalog):
    async with start_cluster(tmp_path, catalog=catalog, grpc=False) as cluster:
        with pytest.raises(InvalidArgument, match="first key must have admin"):
            await new_key(cluster.api, "weak", ("admin", "a"))
        expected = {
            await new_key(cluster.api, "root", ("admin", "*")): [set(METHODS)] * 3,
            "": [set()] * 3,
            "msa_x": [set()] * 3,
        }
        for scope, calls in (("read", READ), ("write", WRITE), ("admin", ADMIN)):
            expected[await new_key(cluster.api, scope, (scope, "a"))] = [calls, ANY_KEY, ANY_KEY | {"Embed", "Rerank"}]
        expected[await new_key(cluster.api, "wide", ("read", "*"), ("write", "default"))] = [READ, READ, WRITE]

        server = Server("127.0.0.1", 0)
        guard = Guard(
            Anything(), cluster.gateway.keyring, cluster.gateway._rates, cluster.gateway._ledger, Monitor(), 60
        )
        async with server.serving(dict.fromkeys(api.DESCRIPTOR.services_by_name.values(), guard)):
            for secret, calls in expected.items():
                async with connect(server.address, secret) as client:
                    assert [await permitted(client, bank) for bank in ("a", "b", "")] == calls
        stored = repr(await cluster.gateway.catalog.read(lambda db: db.execute(keys.api_keys.select()).all()))
        assert not any(secret in stored for secret in expected if len(secret) > 9)


async def test_a_key_sees_only_its_banks_and_sessions_and_is_limited_and_revoked(tmp_path):
    async def revoked():
        with contextlib.suppress(Unauthenticated):
            return not await bob.status(api.StatusRequest())
        return True

    async with (
        start_cluster(tmp_path) as cluster,
        cluster.another_gateway() as other,
        contextlib.AsyncExitStack() as stack,
    ):
        await put(cluster.api, ["one"], "a"), await put(cluster.api, ["two"], "b")
        secrets = [await new_key(cluster.gateway, "root", ("admin", "*"))]
        secrets += [await new_key(cluster.gateway, n, ("read", n[0]), rate=r) for n, r in (("alice", 0.01), ("bob", 0))]
        root, alice, bob = [await stack.enter_async_context(connect(cluster.address, secret)) for secret in secrets]
        status = await bob.status(api.StatusRequest())
        assert [bank.name for bank in status.banks] == ["b"] and not status.nodes

        await generate(bob, token_ids={"ids": [5] * 40}, stopping={"max_tokens": 1}, session={"id": "s"})
        evictions = [await client.evict_session(api.EvictSessionRequest(id="s")) for client in (root, bob)]
        assert [eviction.found for eviction in evictions] == [False, True]

        assert await search(alice, "q", bank="a")
        with pytest.raises(Exhausted, match=r"limited to 0\.01 requests") as caught:
            await search(alice, "q", bank="a")
        assert 90 < caught.value.retry_seconds <= 100 and await search(bob, "q", bank="b")

        with pytest.raises(InvalidArgument, match="last key with admin"):
            await root.delete_key(api.DeleteKeyRequest(name="root"))
        await other.delete_key(api.DeleteKeyRequest(name="bob"))
        await eventually(revoked)


def test_a_gateway_that_needs_keys_does_not_fall_open_without_any():
    keyring = Keyring(None)
    assert keyring.identify("") is None
    keyring.required = True
    with pytest.raises(Unauthenticated):
        keyring.identify("")


async def test_nodes_take_only_their_own_authoritys_certificates_and_follow_a_rotation(loaded, tmp_path, monkeypatch):
    async def reaches(tls):
        async with contextlib.aclosing(Peers(tls)) as peers:
            with contextlib.suppress(Unavailable):
                return bool(await peers.node(server.address).info(node.InfoRequest()))
        return False

    monkeypatch.setattr(channel_module, "_ROTATION_SECONDS", 0)
    files, stranger = issue(tmp_path / "ours"), issue(tmp_path / "theirs")
    server, old = Server("127.0.0.1", 0, Tls(files, NODE_NAME)), TlsFiles(*map(tmp_path.joinpath, "cka"))
    for copy, path in zip(vars(old).values(), vars(files).values(), strict=True):
        copy.write_bytes(path.read_bytes())
    services = {node.DESCRIPTOR.services_by_name["NodeService"]: loaded.decode[0]}
    async with server.serving(services), contextlib.aclosing(Peers(Tls(files, NODE_NAME))) as lasting:
        assert await lasting.node(server.address).info(node.InfoRequest())
        others = (TlsFiles(authority=files.authority), replace(stranger, authority=files.authority), stranger)
        assert [await reaches(tls) for tls in (None, *(Tls(other, NODE_NAME) for other in others))] == [False] * 4

        files.key.write_bytes(stranger.key.read_bytes())  # Halfway through a rotation.
        assert await reaches(Tls(old, NODE_NAME))
        channel = lasting._remote[server.address][1]._channel
        issue(tmp_path / "ours")
        assert await reaches(Tls(files, NODE_NAME)) and not await reaches(Tls(old, NODE_NAME))
        assert await lasting.node(server.address).info(node.InfoRequest())
        assert lasting._remote[server.address][1]._channel is not channel


@pytest.mark.long
def test_a_cluster_under_tls_and_keys_answers_and_logs_no_secret_or_text(tmp_path):
    edge, inner, model = issue(tmp_path / "edge"), issue(tmp_path / "inner"), ("--model", tiny.MODEL)
    mutual = ("--node-cert", inner.certificate, "--node-key", inner.key, "--node-ca", inner.authority)
    secret = msa("key", "create", "root", "--grant=admin", "--data", tmp_path).stdout.strip()
    with contextlib.ExitStack() as stack:
        roles = {"memory": ["--data", tmp_path], "prefill": model, "decode": model}
        nodes = [stack.enter_context(daemon(tmp_path / f"{r}.log", "node", r, *f, *mutual)) for r, f in roles.items()]
        flags = (*model, "--data", tmp_path, "--tls-cert", edge.certificate, "--tls-key", edge.key, *mutual)
        gateway = stack.enter_context(
            daemon(tmp_path / "gateway.log", "gateway", *flags, "--nodes", ",".join(node.address for node in nodes))
        )
        target = ("--server", gateway.address, "--tls-ca", edge.authority)
        assert "needs an API key" in msa("ls", *target, check=False).stderr
        msa("add", *target, tiny.CORPUS_FILE, MSA_API_KEY=secret)
        [reader] = msa_json("key", "create", "reader", "--grant=read:default", *target, MSA_API_KEY=secret)
        [answer] = msa_json("ask", *target, "--api-key", reader["secret"], tiny.CASES[0]["question"])
        assert answer["answer"] == "Orla Venn" and "read:default" in msa("key", "ls", "--data", tmp_path).stdout
    logs = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert not [text for text in (secret, reader["secret"], "Tarn", "Orla") if text in logs]


async def test_an_unexpected_error_is_logged_without_its_message(loaded, monkeypatch, caplog):
    question = "a private question"

    def fail(*_):
        raise KeyError(question)

    monkeypatch.setattr(Executor, "launch", fail)
    with pytest.raises(MsaError, match="KeyError"):
        await ask(loaded.api, question)
    assert "KeyError at" in caplog.text and "private" not in caplog.text


@pytest.mark.parametrize(
    "command", [("node", "memory"), ("gateway", "--nodes=127.0.0.1:1", "--model", tiny.MODEL)], ids=["node", "gateway"]
)
def test_listening_beyond_loopback_with_no_authentication_is_refused(command, tmp_path):
    result = msa(*command, "--data", tmp_path, "--host=0.0.0.0", "--grpc-port=0", check=False)
    assert result.returncode and "would let anybody in" in result.stderr and "--insecure" in result.stderr


def test_a_file_that_unpacks_beyond_all_reason_is_refused(tmp_path):
    (path := tmp_path / "a.txt.gz").write_bytes(
        gzip.compress(b"a" * (8 << 20)) * (1 + limits.UNPACKED_BYTES // (8 << 20))
    )
    corpus = Corpus(path)
    assert not list(corpus) and "unpacks to more than" in str(corpus.problems[0])


@pytest.mark.parametrize(
    ("call", "message", "cause"),
    [
        ("batch_ask", api.BatchAskRequest(requests=[{}] * 100_001), "number of questions"),
        ("delete_documents", api.DeleteDocumentsRequest(ids=[""] * 100_001), "number of ids"),
        ("put_documents", api.PutDocumentsRequest(documents=[{}] * 100_001), "documents in a message"),
        ("put_documents", api.PutDocumentsRequest(documents=[{"id": "a", "source": "s" * 9000}]), "limit is 8192"),
        ("generate", api.GenerateRequest(text="a", stopping={"stop_token_ids": range(1025)}), "stop tokens"),
        ("generate", api.GenerateRequest(token_ids={"ids": [5] * 3_000_000}), "limit is 32768"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_too_much_of_anything_is_refused_with_the_limit(loaded, call, message, cause):
    with pytest.raises(InvalidArgument, match=cause):
        made = getattr(loaded.api, call)(stream_of([message]) if call == "put_documents" else message)
        await (made if asyncio.iscoroutine(made) else anext(made))


async def test_the_operators_key_follows_its_secret_and_a_weak_one_is_refused(tmp_path):
    for secret, other in (("a" * 16, "b" * 16), ("b" * 16, "a" * 16)):
        async with start_cluster(tmp_path, grpc=False, gateway={"admin_key": secret}) as cluster:
            assert cluster.gateway.keyring.identify(secret).grants[0].scope == api.SCOPE_ADMIN
            with pytest.raises(Unauthenticated):
                cluster.gateway.keyring.identify(other)
    with pytest.raises(InvalidArgument, match="at least 16"):
        async with start_cluster(tmp_path, grpc=False, gateway={"admin_key": "short"}):
            pass


async def test_a_restore_that_names_no_bank_needs_admin_on_all_of_them(tmp_path):
    async with start_cluster(tmp_path) as cluster:
        await put(cluster.api, ["Text."], "other")
        data = await snapshot(cluster.api, "other")
        await new_key(cluster.gateway, "root", ("admin", "*"))
        async with connect(cluster.address, await new_key(cluster.gateway, "one", ("admin", "default"))) as client:
            with pytest.raises(PermissionDenied, match="every bank"):
                await restore(client, data, replace=True)
