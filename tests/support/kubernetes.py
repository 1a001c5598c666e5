"""A real API server on loopback. It has no controllers and no nodes, so nothing that it stores is run."""

import contextlib
import json
import subprocess
import time

from cryptography.hazmat.primitives import serialization

from tests.support.certificates import issue
from tests.support.files import write
from tests.support.programs import free_ports, program, running_program


class ApiServer:
    def __init__(self, config):
        self.config = config

    def kubectl(self, *arguments, manifests=()):
        return subprocess.run(
            [program("kubectl"), f"--kubeconfig={self.config}", f"--cache-dir={self.config.parent}", *arguments],
            input=json.dumps({"apiVersion": "v1", "kind": "List", "items": list(manifests)}),
            capture_output=True,
            text=True,
            timeout=60,
        )

    def create(self, *manifests):
        result = self.kubectl("create", "-f-", manifests=manifests)
        assert result.returncode == 0, result.stderr


@contextlib.contextmanager
def running_api_server(folder):
    files, (port, client, peer) = issue(folder), free_ports(3)
    key = serialization.load_pem_private_key(files.key.read_bytes(), None).public_key()
    public = key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    etcd, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
    store = {
        "data-dir": folder / "etcd",
        "unsafe-no-fsync": "true",
        **dict.fromkeys(("listen-client-urls", "advertise-client-urls"), etcd),
        **dict.fromkeys(("listen-peer-urls", "initial-advertise-peer-urls"), peers),
        "initial-cluster": f"default={peers}",
    }
    api = {
        "etcd-servers": etcd,
        **dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1"),
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "10.96.0.0/24",
        "tls-cert-file": files.certificate,
        "tls-private-key-file": files.key,
        "token-auth-file": write(folder / "tokens", "test,test,test,system:masters\n"),
        "service-account-issuer": "test",
        "service-account-key-file": write(folder / "public.pem", public),
        "service-account-signing-key-file": files.key,
    }
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(files.authority)}
    config = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": "test"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "msa"}}],
    }
    server, log = ApiServer(write(folder / "config", json.dumps(config))), folder / "api.log"
    with (
        running_program(folder / "etcd.log", "etcd", *(f"--{name}={value}" for name, value in store.items())),
        running_program(log, "kube-apiserver", *(f"--{name}={value}" for name, value in api.items())) as process,
    ):
        deadline = time.monotonic() + 120
        while server.kubectl("get", "--raw=/readyz").returncode:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
            time.sleep(0.5)
        yield server
