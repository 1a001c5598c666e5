"""Makes a release's Secrets from within its cluster."""

import json
import os
import secrets
import ssl
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from pathlib import Path
from typing import Any

from msa_core.errors import Unavailable, Unsupported
from msa_core.rpc.tls import NODE_NAME

_VALIDITY = timedelta(days=3650)
_TIMEOUT_SECONDS = 30


def admin_key() -> dict[str, Any]:
    return {"stringData": {"admin-key": f"msa_{secrets.token_urlsafe(32)}"}}


def node_certificates() -> dict[str, Any]:
    """The authority's own key is thrown away, so it signs no other."""
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
    except ImportError:
        raise Unsupported("making certificates needs the `kubernetes` extra") from None
    authority_key, node_key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    authority = f"{NODE_NAME}-authority"
    since = datetime.now(UTC) - timedelta(days=1)

    def signed(name: str, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> str:
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (authority, name))
        draft = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), since, since + _VALIDITY
        )
        for extension in extensions:
            draft = draft.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return draft.sign(authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()

    uses = x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH, x509.oid.ExtendedKeyUsageOID.CLIENT_AUTH])
    plain = serialization.NoEncryption()
    files = {
        "ca.crt": signed(authority, authority_key, x509.BasicConstraints(ca=True, path_length=0)),
        "tls.crt": signed(NODE_NAME, node_key, x509.SubjectAlternativeName([x509.DNSName(NODE_NAME)]), uses),
        "tls.key": node_key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, plain
        ).decode(),
    }
    return {"type": "kubernetes.io/tls", "stringData": files}


def create_secret(account: Path, name: str, content: dict[str, Any]) -> bool:
    """False if there is one of that name. It needs no right but to create, so it can read none."""
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if not host:
        raise Unavailable("this runs in a Kubernetes pod, and KUBERNETES_SERVICE_HOST isn't set")
    namespace, token = ((account / file).read_text().strip() for file in ("namespace", "token"))
    request = urllib.request.Request(
        f"https://{f'[{host}]' if ':' in host else host}:{port}/api/v1/namespaces/{namespace}/secrets",
        json.dumps({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}} | content).encode(),
        {"authorization": f"Bearer {token}", "content-type": "application/json"},
    )
    secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=account / "ca.crt"))
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({}), secure).open(
            request, timeout=_TIMEOUT_SECONDS
        ).close()
    except urllib.error.HTTPError as error:
        if error.code == HTTPStatus.CONFLICT:
            return False
        raise Unavailable(f"Kubernetes refuses to make the Secret {name}: {error.code} {error.reason}") from None
    return True
