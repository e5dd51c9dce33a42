"""A real PostgreSQL on loopback. Import `postgres` and `database_url` into a conftest."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from tests.support.s3 import free_ports
from tests.support.scripted_front import wait_until

_NOBODY = 65534


class Postgres:
    def __init__(self, program, how):
        (port,) = free_ports(1)
        self._base = f"postgresql://paddock@127.0.0.1:{port}"
        self._command = [program, "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ".", "-F"]
        self._how = how
        self._socket = f"host={how['cwd']}/data&port={port}"

    def start(self):
        self._process = subprocess.Popen(self._command, **self._how)
        wait_until(self.answers)

    def stop(self):
        """As a crash would."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    @contextmanager
    def outage(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def answers(self):
        try:
            psycopg.connect(f"{self._base}/postgres").close()
        except psycopg.OperationalError:
            return False
        return True

    def new_url(self, *, by_socket=False):
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(f"{self._base}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        if by_socket:
            return f"postgresql://paddock@/{name}?{self._socket}"
        return f"{self._base}/{name}"


@pytest.fixture(scope="session")
def postgres():
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    initdb = shutil.which("initdb", path=os.pathsep.join([os.environ["PATH"], *debian]))
    if initdb is None:
        pytest.skip("needs PostgreSQL: no `initdb` on PATH")
    with tempfile.TemporaryDirectory() as folder:
        how = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            os.chown(folder, _NOBODY, _NOBODY)
            how |= {"user": _NOBODY, "group": _NOBODY}
        create = [initdb, "-D", "data", "-U", "paddock", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(create, check=True, **how)
        server = Postgres(Path(initdb).with_name("postgres"), how)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database_url(request):
    """An empty database of each kind. None is SQLite in the home."""
    return None if request.param == "sqlite" else request.getfixturevalue("postgres").new_url()
