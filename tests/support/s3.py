"""A real S3 server, SeaweedFS, on loopback. Import `s3_server` and `s3_url` into a conftest."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from paddock.artifacts.store import open_store
from paddock.errors import PaddockError

_PORTS = ("master", "volume", "filer", "s3")


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


class S3Server:
    def __init__(self, folder):
        self._folder = Path(folder)
        names = [f"{part}.{port}" for part in _PORTS for port in ("port", "port.grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        # Given always, since a client with no credentials asks a cloud's metadata address.
        self.variables = {
            "AWS_ACCESS_KEY_ID": "paddock",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def new_url(self):
        """A store in a bucket that does not exist yet."""
        return f"s3://test-{secrets.token_hex(4)}/artifacts?endpoint={self.endpoint}"

    def start(self):
        key, secret, _ = self.variables.values()
        identity = {
            "name": key,
            "credentials": [{"accessKey": key, "secretKey": secret}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = {
            **self._ports,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": ".",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "master.raftHashicorp": "true",  # elects itself sooner
            "master.electionTimeout": "500ms",
            "volume.max": 1000,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())],
                cwd=self._folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self._folder)},
                stdout=log,
                stderr=log,
            )
        self._wait_until_it_stores()

    def stop(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def outage(self):
        """The server is down inside the block, and has its data again after it."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    def _wait_until_it_stores(self):
        deadline = time.monotonic() + 120
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            for name, value in self.variables.items():
                patch.setenv(name, value)
            Path(folder, "file").write_text("ready?")
            store = open_store(f"s3://probe?endpoint={self.endpoint}", Path(folder))
            while self._process.poll() is None and time.monotonic() < deadline:
                try:
                    return store.put("probe", Path(folder))
                except PaddockError:
                    time.sleep(0.2)
        self.stop()
        raise AssertionError(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()}")


@contextmanager
def running_s3():
    if shutil.which("weed") is None:
        pytest.skip("needs SeaweedFS: no `weed` on PATH")
    with tempfile.TemporaryDirectory() as folder:
        server = S3Server(folder)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def s3_server():
    with running_s3() as server:
        yield server


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    """A new store's URL, with the credentials set for this process and its children."""
    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    return s3_server.new_url()
