"""Deletes what is kept only for a time: turns, stored responses, and battles with no vote."""

import time

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session

from paddock.db.database import Database
from paddock.db.tables import BattleRow, ResponseRow, TurnRow


async def delete_expired(db: Database) -> None:
    """It writes only if there is something to delete, since a write wakes every server."""
    now = time.time()
    expired = {table: table.expires < now for table in (TurnRow, ResponseRow, BattleRow)}

    def has_any(session: Session) -> bool:
        return any(session.scalar(select(exists().where(each))) for each in expired.values())

    def delete_all(session: Session) -> None:
        for table, condition in expired.items():
            session.execute(delete(table).where(condition))

    if await db.read(has_any):
        await db.write(delete_all)
