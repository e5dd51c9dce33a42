"""A local replica: loads one model and serves it on a private Unix socket."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

from paddock import environment
from paddock.errors import ConfigurationError
from paddock.replica.parent import Parent, run_child

_MAX_SOCKET_PATH_BYTES = 103  # macOS; Linux allows 107
_SOCKET_PATH_TAIL = "/paddock-12345678/socket"


def _private_socket_path() -> Path:
    """In a new folder that only this user may enter. The home's own path may be too long."""
    longest = os.fsencode(tempfile.gettempdir() + _SOCKET_PATH_TAIL)
    parent = None if len(longest) <= _MAX_SOCKET_PATH_BYTES else "/tmp"
    return Path(tempfile.mkdtemp(prefix="paddock-", dir=parent), "socket")


async def _serve(parent: Parent) -> None:
    from paddock.backends.choose import open_backend
    from paddock.replica.server import ReplicaServer
    from paddock.spec.deployment import ReplicaSpec

    backend = open_backend(ReplicaSpec.model_validate(parent.order["spec"]))
    environment.collect_garbage_as_usual()
    handle = ReplicaServer(backend, parent.order["secret"]).handle
    try:
        path = _private_socket_path()
        parent.before_ending(lambda: shutil.rmtree(path.parent, ignore_errors=True))
        server = await asyncio.start_unix_server(handle, path, backlog=128)
    except OSError as error:
        raise ConfigurationError(
            f"The replica could not make its socket: {error}. Set TMPDIR to a writable folder."
        ) from error
    parent.send(socket=str(path))
    await server.serve_forever()


if __name__ == "__main__":
    run_child(lambda parent: asyncio.run(_serve(parent)))
