"""Cancels a request's work when its client leaves, whether it streams, runs or waits."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paddock.api.exchange import CLIENT_LEFT, Exchange
from paddock.api.guards.body import UPLOAD_PATH


class CancelOnDisconnect:
    """Goes inside `BoundedBody`, so the first message is the whole body and the next is the end."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == UPLOAD_PATH:  # reading its body is how it learns of a disconnect
            await self._app(scope, receive, send)
            return
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait(await receive())
        # A timeout is asyncio's cancel scope. It cancels once, so clean-up code may still await.
        work = asyncio.timeout(None)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.reschedule(0)

        async def send_until_done(message: Message) -> None:
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                watcher.cancel()  # the server reports a finished response as a disconnect too

        watcher = asyncio.create_task(watch())
        try:
            async with work:
                await self._app(scope, inbox.get, send_until_done)
        except TimeoutError:
            if not work.expired():
                raise
            Exchange.of(scope).status = CLIENT_LEFT
        finally:
            watcher.cancel()
