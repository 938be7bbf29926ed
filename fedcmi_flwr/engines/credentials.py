"""Throwaway TLS certificates and node keys for a federation on loopback."""

import ipaddress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat


@dataclass(frozen=True)
class TlsFiles:
    """Signed by itself, so it is also what the nodes are told to trust."""

    public: Path
    private: Path


def make_certificate(folder: Path) -> TlsFiles:
    key = ec.generate_private_key(ec.SECP384R1())
    name, now = x509.Name.from_rfc4514_string("CN=fedcmi local federation"), datetime.now(UTC)
    loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(minutes=5))
        .not_valid_after(now + timedelta(days=30))
        .add_extension(x509.SubjectAlternativeName([loopback]), critical=False)
        .sign(key, hashes.SHA256())
    )
    files = TlsFiles(folder / "superlink.pem", folder / "superlink.key")
    files.public.write_bytes(certificate.public_bytes(Encoding.PEM))
    _write_private(key, PrivateFormat.PKCS8, files.private)
    return files


def make_node_key(private: Path) -> Path:
    """Write a key as Flower wants it (P-384, OpenSSH), and return its public half's file."""
    key = ec.generate_private_key(ec.SECP384R1())
    _write_private(key, PrivateFormat.OpenSSH, private)
    public = private.with_suffix(".pub")
    public.write_bytes(key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
    return public


def _write_private(key: ec.EllipticCurvePrivateKey, form: PrivateFormat, file: Path) -> None:
    file.touch(mode=0o600)
    file.write_bytes(key.private_bytes(Encoding.PEM, form, serialization.NoEncryption()))
