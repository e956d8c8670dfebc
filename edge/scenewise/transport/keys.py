"""CURVE keys. Each peer has a key directory, which every command accepts as `--keys`.

own.key_secret      this peer's key pair
server.key          the public key of the server that it connects to, which is the vehicle
clients/NAME.key    the public keys of the authorized clients; only the vehicle has any
"""

import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import zmq.auth
from zmq.utils import z85

from scenewise.common.atomic_write import write_atomic
from scenewise.errors import ScenewiseError

VEHICLE = "vehicle"  # the name of the server's key directory
_SECRET_FILE, _SERVER_FILE, _CLIENTS_DIRECTORY = "own.key_secret", "server.key", "clients"


@dataclass(frozen=True, repr=False)
class CurveKeys:
    """One peer's Z85-encoded keys. It has no `repr`, so that the secret key is never logged."""

    public: bytes
    secret: bytes
    server: bytes
    clients: frozenset[bytes]

    @classmethod
    def read(cls, directory: Path) -> "CurveKeys":
        """Return the keys in one peer's key directory."""
        public, secret = _read_certificate(secret_path := directory / _SECRET_FILE)
        if secret is None:
            raise ScenewiseError(f"{secret_path} contains no secret key. Copy the directory again.")
        client_paths = (directory / _CLIENTS_DIRECTORY).glob("[!.]*.key")
        clients = frozenset(_read_certificate(path)[0] for path in client_paths)
        return cls(public, secret, _read_certificate(directory / _SERVER_FILE)[0], clients)

    def callback(self, domain: str, key: bytes) -> bool:
        """Return whether a client's `key` is authorized. pyzmq's authenticator needs this name."""
        return key in self.clients


def generate_keys(root: Path, clients: Sequence[str]) -> list[Path]:
    """Create the missing key directories under `root`, and return them. No key is replaced."""
    for name in clients:
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise ScenewiseError(f"{name!r} cannot name a client. Use letters, digits and dashes.")
    names = dict.fromkeys((VEHICLE, *clients))  # the vehicle is also a client, of its cameras
    missing_names = [name for name in names if not (root / name / _SECRET_FILE).exists()]
    for name in missing_names:
        if (public_path := _get_public_key_path(root, name)).exists():
            raise ScenewiseError(
                f"{name!r} has a key already, but {root / name / _SECRET_FILE} is missing. Choose "
                f"another name, or first delete {public_path}, which revokes the old key."
            )
    for name in missing_names:
        _create_key_directory(root, name)
    return [root / name for name in missing_names]


def _get_public_key_path(root: Path, name: str) -> Path:
    return root / VEHICLE / _CLIENTS_DIRECTORY / f"{name}.key"


def _create_key_directory(root: Path, name: str) -> None:
    """Write all of a peer's files or none. The secret key marks completion, so it comes last."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        certificate_paths = zmq.auth.create_certificates(temporary_directory, name)
        public, secret = (Path(path).read_bytes() for path in certificate_paths)
    directory, public_path = root / name, _get_public_key_path(root, name)
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o700)
    public_path.parent.mkdir(exist_ok=True)
    with ExitStack() as rollback:
        write_atomic(public_path, public)
        rollback.callback(public_path.unlink)
        write_atomic(directory / _SERVER_FILE, _get_public_key_path(root, VEHICLE).read_bytes())
        rollback.callback((directory / _SERVER_FILE).unlink)
        write_atomic(directory / _SECRET_FILE, secret, mode=0o600)
        rollback.pop_all()


def _read_certificate(path: Path) -> tuple[bytes, bytes | None]:
    """Return the public key, and the secret key if the file has one."""
    if not path.is_file():
        raise ScenewiseError(
            f"{path} is missing. Pass one of the directories that `scenewise keys` creates, "
            f"such as keys/{VEHICLE}."
        )
    with suppress(ValueError):
        keys = zmq.auth.load_certificate(path)
        if all(len(key) == 40 and set(key) <= set(z85.Z85CHARS) for key in keys if key is not None):
            return keys
    raise ScenewiseError(f"{path} is corrupted. Copy it again, or run `scenewise keys`.")
