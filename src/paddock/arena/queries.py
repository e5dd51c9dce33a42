"""The reads and writes of battles and votes that several callers share."""

import time
from collections.abc import Iterable

from sqlalchemy import ColumnElement, Select, and_, exists, func, select, union_all
from sqlalchemy.orm import Session, aliased

from paddock.arena.panels import PEOPLE, panel_of, sources
from paddock.arena.votes import length_gap
from paddock.db.json_columns import field_of
from paddock.db.tables import BattleRow, BoardRow, SubmissionRow, VoteRow
from paddock.spec.arena import BattlePage, Rating, Source, VotedBattle, Winner
from paddock.spec.judging import JudgeReport
from paddock.spec.keys import Caller

PAGE_SIZE = 200


def deployed_in(session: Session, arena: str) -> dict[str, int]:
    """Each submission's id, oldest first, with the last vote before its counts begin."""
    table = SubmissionRow
    retired_at = field_of(table.results, "retired_at_vote").as_integer()
    query = select(table.id, func.coalesce(retired_at, 0)).filter_by(arena=arena, status="deployed")
    return dict(session.execute(query.where(table.listed).order_by(table.number)).all())


def ratings_of(
    session: Session, arena: str, source: str, ids: Iterable[str] | None = None
) -> dict[str, Rating]:
    """From the latest fit. A submission with no votes has none."""
    stored = board.ratings if (board := session.get(BoardRow, (arena, source))) else {}
    return {id: Rating(**stored[id]) for id in (stored if ids is None else ids) if id in stored}


def rating_of(session: Session, arena: str, source: str, id: str) -> Rating | None:
    stored = session.scalar(select(BoardRow.ratings[id]).filter_by(arena=arena, source=source))
    return Rating(**stored) if stored else None


def add_vote(
    session: Session,
    battle: BattleRow,
    source: str,
    voter: str,
    winner: Winner,
    consistent: bool | None = None,
) -> None:
    battle.expires = None
    session.add(battle)
    session.flush()
    # The judge's second opinion on people's battles is no random sample, so it tests nothing.
    is_tested = source == "people" or battle.owner is None
    session.add(
        VoteRow(
            battle_id=battle.id,
            source=source,
            voter=voter,
            created=time.time(),
            arena=battle.arena,
            left_id=battle.left_id,
            right_id=battle.right_id,
            tested_id=battle.tested_id if is_tested else None,
            winner=winner,
            length_gap=length_gap(*map(len, battle.replies)),
            consistent=consistent,
        )
    )


def vote_on(session: Session, battle_id: str, source: str) -> VoteRow | None:
    return session.scalar(select(VoteRow).filter_by(battle_id=battle_id, source=source))


def awaiting_second_opinion(session: Session, id: str, source: str, limit: int) -> list[str]:
    """The submission's latest battles in which a person chose a winner, and the panel has not."""
    other = aliased(VoteRow)
    judged = exists().where(other.battle_id == VoteRow.battle_id, other.source == source)
    query = select(VoteRow.battle_id).where(
        _played_by([id], [PEOPLE]), VoteRow.winner != "tie", ~judged
    )
    return list(session.scalars(query.order_by(VoteRow.number.desc()).limit(limit)))


def judge_report(session: Session, arena: str, source: str) -> JudgeReport:
    judge, person = aliased(VoteRow), aliased(VoteRow)

    def count(*conditions: ColumnElement[bool]) -> ColumnElement[int]:
        return func.count().filter(and_(*conditions))

    has_winner = judge.winner != "tie"
    query = (
        select(
            func.count(),
            count(judge.consistent.is_(True)),
            count(judge.consistent.is_not(None)),
            count(judge.winner == "left", judge.length_gap > 0)
            + count(judge.winner == "right", judge.length_gap < 0),
            count(has_winner, judge.length_gap != 0),
            count(has_winner, person.winner == judge.winner),
            count(has_winner, person.winner != "tie"),
        )
        .select_from(judge)
        .outerjoin(person, and_(person.battle_id == judge.battle_id, person.source == "people"))
        .where(judge.arena == arena, judge.source == source)
    )
    battles, consistent, asked, longer, uneven, agreed, shared = session.execute(query).one()
    return JudgeReport(
        battles=battles,
        order_consistency=consistent / asked if asked else None,
        longer_wins=longer / uneven if uneven else None,
        shared_battles=shared,
        agreement=agreed / shared if shared else None,
    )


def voted_battles(
    session: Session,
    caller: Caller,
    source: Source,
    arena: str | None,
    after: int,
    panel: str | None = None,
) -> BattlePage:
    """An admin gets them all, and a developer those that their own submissions played."""
    caller.require("developer", "export battles")
    query = select(VoteRow, BattleRow).join(BattleRow)
    wanted: list[str] = [PEOPLE] if source == PEOPLE and panel is None else sources(session, panel)
    if caller.is_admin:
        query = query.where(VoteRow.source.in_(wanted), VoteRow.number > after)
        query = query.where(VoteRow.arena == arena) if arena else query
    else:
        own = select(SubmissionRow.id).filter_by(owner=caller.user)
        query = query.where(_played_by(own.filter_by(arena=arena) if arena else own, wanted, after))
    rows = session.execute(query.order_by(VoteRow.number).limit(PAGE_SIZE)).all()
    battles = (
        {
            "battle_id": battle.id,
            "arena": vote.arena,
            "source": PEOPLE if vote.source == PEOPLE else "judge",
            "panel": panel_of(vote.source),
            "voter": vote.voter,
            "voted_at": vote.created,
            "conversation": battle.conversation,
            "left": vote.left_id,
            "right": vote.right_id,
            "winner": vote.winner,
            "left_reply": battle.replies[0],
            "right_reply": battle.replies[1],
        }
        for vote, battle in rows
    )
    return BattlePage(
        battles=tuple(map(VotedBattle.model_validate, battles)),
        next=rows[-1][0].number if len(rows) == PAGE_SIZE else None,
    )


def _played_by(
    ids: list[str] | Select[str], wanted: list[str], after: int = 0
) -> ColumnElement[bool]:
    """Each side is asked apart, so that its index is used and no other model's vote is read."""
    vote = aliased(VoteRow)
    numbers = select(vote.number).where(vote.source.in_(wanted), vote.number > after)
    sides = (numbers.where(side.in_(ids)) for side in (vote.left_id, vote.right_id))
    return VoteRow.number.in_(union_all(*sides))
