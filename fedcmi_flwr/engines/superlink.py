"""A SuperLink and real SuperNodes on loopback, with a throwaway certificate and node keys."""

import ipaddress
import socket
import subprocess
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedcmi_flwr.engines.processes import ProcessGroup, flower_environment
from fedcmi_flwr.errors import RunError

CONNECTION, LOOPBACK, START_SECONDS = "fedcmi", "127.0.0.1", 120


class Federation:
    """A SuperLink with TLS, which `flwr` knows as CONNECTION under `env`, and its nodes."""

    def __init__(self, group: ProcessGroup, log: Path) -> None:
        self._group, self._log, port = group, log, free_port()
        self._address, self.env = f"{LOOPBACK}:{port}", flower_environment(group.scratch)
        unproxied = self.env.get("no_proxy", self.env.get("NO_PROXY", ""))
        self.env["no_proxy"] = self.env["NO_PROXY"] = f"{unproxied},{LOOPBACK}".lstrip(",")
        certificate, key = map(str, _make_certificate(group.scratch))
        self._trust = ["--root-certificates", certificate]

        config = Path(self.env["FLWR_HOME"], "config.toml")
        config.parent.mkdir()
        connection = {"address": self._address, "root-certificates": certificate}
        connections = {"default": CONNECTION, CONNECTION: connection}
        config.write_text(tomli_w.dumps({"superlink": connections}), encoding="utf-8")

        # Left to itself the SuperLink would detach its SuperExec, out of the watcher's sight.
        link = self._start(
            *("flower-superlink", "--host", LOOPBACK, "--port", port, "--isolation", "process"),
            *("--ssl-ca-certfile", certificate, "--ssl-certfile", certificate),
            *("--ssl-keyfile", key, "--enable-supernode-auth", "--database", "state.db"),
        )
        deadline = time.monotonic() + START_SECONDS
        while not is_listening(LOOPBACK, port):
            if link.poll() is not None or time.monotonic() > deadline:
                raise RunError(f"Flower's SuperLink did not start. See {log}")
            time.sleep(0.05)
        self._start("flower-superexec", *self._trust, "--runtime-api-address", self._address)

    def new_keys(self, count: int) -> list[Path]:
        """Make private keys, and register their public halves with the SuperLink."""
        keys = [self._group.scratch / f"node-{number}" for number in range(count)]
        started = [self._start("flwr", "supernode", "register", make_node_key(k)) for k in keys]
        if any(process.wait() for process in started):
            raise RunError(f"a node's key could not be registered. See {self._log}")
        return keys

    def start_node(
        self, config: Mapping[str, str | int], key: Path, **env: str
    ) -> "subprocess.Popen[str]":
        """Start a SuperNode with this node config and private key, and any more variables."""
        file = key.with_suffix(".toml")
        file.write_text(tomli_w.dumps(config), encoding="utf-8")
        return self._start(
            *("flower-supernode", "--superlink", self._address, "--port", free_port()),
            *(*self._trust, "--auth-supernode-private-key", key, "--node-config", file),
            **{"FLWR_HOME": f"{key}-home", "OMP_NUM_THREADS": "1", **env},
        )

    def _start(self, *command: object, **env: str) -> "subprocess.Popen[str]":
        try:
            return self._group.start(list(map(str, command)), self.env | env, self._log)
        except FileNotFoundError:
            raise RunError(f"Flower's command {command[0]} is not on PATH") from None


def _make_certificate(folder: Path) -> tuple[Path, Path]:
    """Write a certificate that signs itself, and its private key."""
    key = ec.generate_private_key(ec.SECP384R1())
    name, now = x509.Name.from_rfc4514_string("CN=fedcmi local federation"), datetime.now(UTC)
    loopback = x509.IPAddress(ipaddress.ip_address(LOOPBACK))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(minutes=5))
        .not_valid_after(now + timedelta(days=30))
        .add_extension(x509.SubjectAlternativeName([loopback]), critical=False)
        .sign(key, hashes.SHA256())
    )
    public, private = folder / "superlink.pem", folder / "superlink.key"
    public.write_bytes(certificate.public_bytes(Encoding.PEM))
    _write_private(key, PrivateFormat.PKCS8, private)
    return public, private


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


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True
