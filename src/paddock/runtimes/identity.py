"""Who a server is on a cluster: the mark on what it runs there, and the secrets that guard it."""

import hmac
import itertools
import json
import os
import secrets
from pathlib import Path

from filelock import FileLock, Timeout

from paddock.errors import ConfigurationError
from paddock.spec.service import ServiceSpec


class Identity:
    """Kept in the home, so a restart has the same one. Servers that share a home have one each."""

    def __init__(self, home: Path) -> None:
        folder = home / "cluster"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for number in itertools.count():
                self._lock = FileLock(folder / f"{number}.lock", thread_local=False)
                try:
                    self._lock.acquire(timeout=0)
                except Timeout:
                    continue
                self._key = _read_or_make(folder / f"{number}.key")
                break
        except OSError as error:
            raise ConfigurationError(
                f"Cannot keep the cluster key in {folder}: {error.strerror}. Choose another --home."
            ) from error
        self.owner = self._sign("owner")[:8]

    def secret(self, deployment: str) -> str:
        """What a caller must prove to the replicas of one deployment."""
        return self._sign(f"secret of {deployment}")

    def fingerprint(self, spec: ServiceSpec, *more: object) -> str:
        """Equal for specs whose replicas are interchangeable."""
        parts = [spec.replica.dump_with_secrets(), spec.store, spec.resources.model_dump(), *more]
        return self._sign(json.dumps(parts))[:8]

    def release(self) -> None:
        self._lock.release()

    def _sign(self, text: str) -> str:
        return hmac.new(self._key, text.encode(), "sha256").hexdigest()


def _read_or_make(path: Path) -> bytes:
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        if not (key := file.read()):
            file.write(key := secrets.token_hex(32).encode())
    return key
