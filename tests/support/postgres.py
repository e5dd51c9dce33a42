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
_PGBOUNCER = """[databases]
* = host=127.0.0.1 port={server} user=paddock
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 1
server_reset_query_always = 1
"""


def _answers(base):
    try:
        psycopg.connect(f"{base}/postgres").close()
    except psycopg.OperationalError:
        return False
    return True


class Postgres:
    def __init__(self, program, how):
        (port,) = free_ports(1)
        self._port = port
        self._base = f"postgresql://paddock@127.0.0.1:{port}"
        self._command = [program, "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ".", "-F"]
        self._how = how
        self._socket = f"host={how['cwd']}/data&port={port}"

    def start(self):
        self._process = subprocess.Popen(self._command, **self._how)
        wait_until(lambda: _answers(self._base))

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

    @contextmanager
    def pooled(self, url):
        """The same database, through a PgBouncer that keeps nothing between transactions."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        if program is None:
            pytest.skip("needs `pgbouncer` on PATH")
        (port,) = free_ports(1)
        config = Path(self._how["cwd"], f"pgbouncer-{port}.ini")
        config.write_text(_PGBOUNCER.format(server=self._port, port=port))
        config.chmod(0o644)
        base = f"postgresql://paddock@127.0.0.1:{port}"
        with subprocess.Popen([program, config], **self._how) as process:
            try:
                wait_until(lambda: _answers(base))
                yield url.replace(self._base, base)
            finally:
                process.kill()

    def new_url(self, *, by_socket=False, encoding="UTF8", **defaults):
        """`defaults` are settings that the database gives each session."""
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(f"{self._base}/postgres", autocommit=True) as connection:
            connection.execute(
                f"CREATE DATABASE {name} ENCODING {encoding} LOCALE 'C' TEMPLATE template0"
                if encoding != "UTF8"
                else f"CREATE DATABASE {name}"
            )
            for setting, value in defaults.items():
                connection.execute(f"ALTER DATABASE {name} SET {setting} = '{value}'")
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


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    """An empty database of each kind. None is SQLite in the home."""
    return None if request.param == "sqlite" else request.getfixturevalue("postgres").new_url()
