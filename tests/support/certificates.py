"""Authorities and certificates for loopback."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from msa_core.rpc.tls import NODE_NAME, TlsFiles

_PEM = serialization.Encoding.PEM


def _certificate(name, key, issuer, issuer_key, extension):
    now, (subject, signer) = datetime.datetime.now(datetime.UTC), map(x509.Name.from_rfc4514_string, (name, issuer))
    day = datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        signer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    return builder.add_extension(extension, critical=False).sign(issuer_key, hashes.SHA256()).public_bytes(_PEM)


def issue(folder):
    """Writes a new authority, and a certificate from it that suits a gateway or a node."""
    folder.mkdir(exist_ok=True)
    root, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    names = x509.SubjectAlternativeName([x509.DNSName(NODE_NAME), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    files = TlsFiles(folder / "cert.pem", folder / "key.pem", folder / "ca.pem")
    files.authority.write_bytes(_certificate("CN=root", root, "CN=root", root, x509.BasicConstraints(True, None)))
    files.certificate.write_bytes(_certificate("CN=leaf", key, "CN=root", root, names))
    files.key.write_bytes(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return files
