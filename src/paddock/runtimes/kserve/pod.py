"""A replica in a pod. It listens once the model is warm, and drains on SIGTERM."""

import asyncio
import json
import os
import sys

import uvicorn
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paddock.errors import PaddockError
from paddock.replica.over_http import answer_over_http
from paddock.replica.server import ReplicaServer
from paddock.runtimes.fetching import NODE_FOLDER, load_on_this_node
from paddock.runtimes.protocol import on_change
from paddock.spec.service import ServiceSpec
from paddock.telemetry import configure_logging, get_logger

log = get_logger("paddock.pod")


async def _serve() -> None:
    secret = os.environ.pop("PADDOCK_REPLICA_SECRET")
    hang_seconds = float(os.environ["PADDOCK_HANG_SECONDS"])
    fields = json.loads(os.environ["PADDOCK_SERVICE"])
    if key := os.environ.pop("PADDOCK_REMOTE_API_KEY", None):
        fields["replica"]["remote"]["api_key"] = key
    spec = ServiceSpec.model_validate(fields)
    backend = await load_on_this_node(spec, NODE_FOLDER, on_change(log.info))
    server = ReplicaServer(backend, secret)

    async def application(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health":
            hung = (await backend.status()).load.step_seconds > hang_seconds
            await Response(status_code=503 if hung else 200)(scope, receive, send)
        else:
            await answer_over_http(server, secret, scope, receive, send)

    host, port = os.environ["PADDOCK_HOST"], int(os.environ["PADDOCK_PORT"])
    config = uvicorn.Config(application, host, port, lifespan="off", ws="none", log_config=None)
    await uvicorn.Server(config).serve()


if __name__ == "__main__":
    configure_logging(style="json")
    try:
        asyncio.run(_serve())
    except PaddockError as error:
        # The log's end becomes the pod's termination message, where the server reads this.
        sys.exit(json.dumps({"error": error.to_wire()}))
