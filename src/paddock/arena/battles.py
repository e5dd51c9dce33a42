"""Battles for people: two replies with no names, and then one vote."""

import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from sqlalchemy.orm import Session

from paddock.arena.matchmaking import Field, draw_pairs
from paddock.arena.queries import add_vote, deployed_in, ratings_of, vote_on
from paddock.arena.voters import Allowance, Pseudonyms
from paddock.character.best_of import reply
from paddock.concurrency import together
from paddock.db.database import Database
from paddock.db.submissions import find
from paddock.db.tables import BattleRow
from paddock.errors import ConflictError, ForbiddenError, PaddockError, RouteNotFoundError
from paddock.fleet.fleet import Fleet
from paddock.spec.arena import ArenaOptions, Battle, BattleRequest, Rating, Vote, VoteResult
from paddock.spec.character import CharacterReply, Conversation
from paddock.spec.keys import Caller
from paddock.spec.submission import DEFAULT_ARENA

OPEN_SECONDS = 24 * 3600  # then a battle with no vote is deleted
_MAX_FAILED_MODELS = 3
_ID = re.compile(r"battle_[0-9a-f]{32}")


class Match(NamedTuple):
    left: str
    right: str
    tested: str | None = None

    @classmethod
    def of(cls, one: str, other: str, tested: str | None = None) -> "Match":
        """With the sides drawn at random."""
        return cls(one, other, tested) if secrets.randbits(1) else cls(other, one, tested)

    @classmethod
    def draw(
        cls, models: Sequence[str], ratings: Mapping[str, Rating], subject: str | None = None
    ) -> "Match":
        index = None if subject is None else models.index(subject)
        pairs = draw_pairs(Field.of(models, ratings), np.random.default_rng(), subject_index=index)
        subject, opponent = models[pairs.subject[0]], models[pairs.opponent[0]]
        return cls.of(subject, opponent, subject if pairs.uniform[0] else None)

    def to_row(self, arena: str, conversation: Conversation, replies: Sequence[str]) -> BattleRow:
        return BattleRow(
            id=f"battle_{secrets.token_hex(16)}",
            arena=arena,
            left_id=self.left,
            right_id=self.right,
            tested_id=self.tested,
            conversation=conversation.model_dump(mode="json"),
            replies=[each.strip() for each in replies],  # a leading space would betray a formatter
        )


class Battles:
    def __init__(
        self,
        db: Database,
        fleet: Fleet,
        pseudonyms: Pseudonyms,
        options: ArenaOptions,
        on_vote: Callable[[], None],
    ) -> None:
        self._db = db
        self._fleet = fleet
        self._pseudonyms = pseudonyms
        self._min_score = options.min_family_friendly
        self._on_vote = on_vote
        self._battle_allowance = Allowance(2 * options.votes_per_minute, "battles")
        self._vote_allowance = Allowance(options.votes_per_minute, "votes")

    async def create(self, request: BattleRequest, caller: Caller) -> Battle:
        voter = await self._pseudonyms.of(caller, request.user_id)
        conversation = request.conversation
        self._battle_allowance.spend(voter.counted)
        pair = [self._fleet.identify(name, caller) for name in request.pair or ()]
        arena, models, ratings = await self._db.read(self._field, request.arena, pair)
        failed: set[str] = set()
        while True:
            match = Match.of(*pair) if pair else Match.draw(models, ratings)
            try:
                sides = (match.left, match.right)
                replies = await together(
                    *(self._answer(s, conversation, caller, failed) for s in sides)
                )
                row = match.to_row(arena, conversation, [each.model_output for each in replies])
                break
            except PaddockError:  # one busy or broken model should not close the arena
                models = [id for id in models if id not in failed]
                if len(models) < 2 or len(failed) >= _MAX_FAILED_MODELS:
                    raise
        row.owner, row.voter = caller.user, voter.person if request.user_id else None
        row.expires = time.time() + OPEN_SECONDS
        await self._db.write(lambda session: session.add(row))
        return Battle(
            battle_id=row.id,
            arena=arena,
            left=row.replies[0],
            right=row.replies[1],
            input_was_cut=any(each.dropped.is_any for each in replies),
        )

    async def vote(self, battle_id: str, vote: Vote, caller: Caller) -> VoteResult:
        """On disk once it returns. The same vote may be sent again, and counts once."""
        battle = await self._db.read(_find, battle_id, caller)
        named = await self._pseudonyms.of(caller, vote.user_id)
        if vote.user_id and battle.voter not in (None, named.person):
            raise ForbiddenError("This battle was made for another `user_id`.", param="user_id")
        voter = battle.voter if battle.voter and caller.vouches else named.counted
        self._vote_allowance.spend(voter)

        def record(session: Session) -> list[str | None]:
            if (earlier := vote_on(session, battle_id, "people")) is None:
                add_vote(session, _find(session, battle_id, caller), "people", voter, vote.winner)
            elif (earlier.winner, earlier.voter) != (vote.winner, voter):
                raise ConflictError("This battle has its vote already. Start another.")
            sides = (battle.left_id, battle.right_id)
            return [find(session, id).spec["model_name"] for id in sides]

        left_name, right_name = await self._db.write(record)
        self._on_vote()
        return VoteResult(
            battle_id=battle_id,
            winner=vote.winner,
            left_model=battle.left_id,
            right_model=battle.right_id,
            left_name=left_name,
            right_name=right_name,
        )

    async def _answer(
        self, id: str, conversation: Conversation, caller: Caller, failed: set[str]
    ) -> CharacterReply:
        try:
            model = self._fleet.resolve(id)
            with model.admit(caller) as (backend, reward_model):
                return await reply(
                    backend, reward_model, model.recipe, conversation, open_screen=model.open_screen
                )
        except PaddockError:
            failed.add(id)
            raise

    def _field(
        self, session: Session, arena: str | None, pair: Sequence[str]
    ) -> tuple[str, list[str], dict[str, Rating]]:
        """The arena, those in it who may play, and their ratings."""
        arena = arena or (find(session, pair[0]).arena if pair else None) or DEFAULT_ARENA
        deployed = filter(self._fleet.members, deployed_in(session, arena))
        shown = list(filter(self._fleet.is_shown, deployed))
        safe = f" with a family-friendly score of at least {self._min_score}"
        needs = f"deployed in the arena {arena!r}{safe * (self._min_score is not None)}"
        if absent := [id for id in pair if id not in shown]:
            raise ConflictError(f"Both of a pair must be {needs}, and {absent[0]} is not.")
        models = list(dict.fromkeys(pair)) or shown
        if len(models) < 2:
            raise ConflictError(
                f"A battle needs two different submissions {needs}, and has {len(models)}. "
                "Add one with `paddock submit`."
            )
        return arena, models, ratings_of(session, arena, "people", models)


def _find(session: Session, id: str, caller: Caller) -> BattleRow:
    row = session.get(BattleRow, id) if _ID.fullmatch(id) else None
    if row is None or row.owner != caller.user:
        raise RouteNotFoundError(
            "You have no battle with that id. One with no vote lasts a day. Start another."
        )
    return row
