"""Responses that are kept, so that their user can fetch them or go on from them."""

import time
from collections.abc import Awaitable, Callable

from pydantic_core import to_json
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from paddock.db.database import Database
from paddock.db.identity import user_hash
from paddock.db.tables import Json, ResponseRow
from paddock.errors import RouteNotFoundError
from paddock.spec.submission import writer_of_reply

KEEP_SECONDS = 24 * 3600
MAX_BYTES_A_USER = 1 << 30  # past this, the oldest go early


class ResponseStore:
    def __init__(self, db: Database, withdraw_turn: Callable[[str], Awaitable[None]]) -> None:
        self._db = db
        self._withdraw_turn = withdraw_turn  # an explicit `store` keeps a turn as well

    async def add(
        self, owner: str, response: Json, messages: list[Json], user: str | None = None
    ) -> None:
        """`messages` are the whole conversation, so that it outlasts the earlier responses."""
        nbytes = len(to_json([response, messages]))
        row = ResponseRow(
            id=response["id"],
            owner=owner,
            user_hash=user_hash(user or owner),
            expires=time.time() + KEEP_SECONDS,
            nbytes=nbytes,
            response=response,
            messages=messages,
        )

        def store(session: Session) -> None:
            held = session.scalar(select(func.sum(ResponseRow.nbytes)).filter_by(owner=owner)) or 0
            oldest = select(ResponseRow).filter_by(owner=owner).order_by(ResponseRow.expires)
            while held and held + nbytes > MAX_BYTES_A_USER:
                session.delete(dropped := session.scalars(oldest.limit(1)).one())
                held -= dropped.nbytes
            session.add(row)

        await self._db.write(store)

    async def get(self, owner: str, id: str, param: str | None = None) -> ResponseRow:
        return await self._db.read(_find, owner, id, param)

    async def remove(self, owner: str, id: str) -> None:
        await self.get(owner, id)  # it must be theirs
        await self._withdraw_turn(id)
        await self._db.write(lambda session: session.delete(_find(session, owner, id)))
        await self._db.erase_deleted()


def _find(session: Session, owner: str, id: str, param: str | None = None) -> ResponseRow:
    row = session.get(ResponseRow, id) if writer_of_reply(id) else None
    if row is None or row.owner != owner or row.expires < time.time():
        raise RouteNotFoundError(
            "You have no stored response with that id. One lasts a day, unless `store` was false. "
            "Send the whole conversation in `input`.",
            param=param,
        )
    return row
