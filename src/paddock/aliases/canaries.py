"""Watches both sides of each canary, and ends one whose candidate is clearly worse."""

import math
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from sqlalchemy.orm import Session

from paddock.aliases.evidence import EVIDENCE_NEEDED, TROUBLES, evidence_of_harm
from paddock.db.aliases import clear_canary, note_change
from paddock.db.database import Database
from paddock.db.submissions import add_log, find
from paddock.db.tables import AliasRow, Canary, TroubledUserRow
from paddock.fleet.fleet import Fleet
from paddock.http.routing import RequestState
from paddock.spec.aliases import CanaryReport, CanarySide, Trouble
from paddock.work.write_behind import WriteBehind

REQUESTS_BEFORE_TIMING = 50  # by the baseline, whose latency then settles what is slow
SLOW_FACTOR = 2  # times the baseline's 90th percentile
LEAST_SLOW_SECONDS = 1.0
_BUCKETS_A_DOUBLING = 4
_WORDING: dict[Trouble, str] = {
    "errors": "met an error",
    "latency": "had a slow reply",
    "feedback": "gave a thumb down",
}


class _Seen(NamedTuple):
    alias: str
    salt: str
    share: float
    is_candidate: bool
    what: str
    user_hash: str | None = None  # with one, `what` is a trouble, which counts once a user


class Canaries:
    def __init__(self, db: Database, fleet: Fleet) -> None:
        self.counts = WriteBehind(db, _write)
        self._db = db
        self._fleet = fleet

    def record(self, route: str, status: int, state: RequestState) -> None:
        if (exposure := state.exposure) is None:
            return
        name, split, user = exposure
        seen = partial(_Seen, name, split.salt, split.share, exposure.is_candidate)
        self.counts.add(seen("requests"))
        if state.is_servers_fault:
            self.counts.add(seen("failures"))
            self.counts.add(seen("errors", user))
        elif status == 200 and not state.error:
            bucket = round(_BUCKETS_A_DOUBLING * math.log2(max(state.seconds, 1e-3)))
            self.counts.add(seen(f"took {bucket}"))
        if split.slow_seconds and state.seconds > split.slow_seconds:  # its client may have left
            self.counts.add(seen("latency", user))

    def record_thumb(self, alias: str, writer: str, voter: str, is_up: bool) -> None:
        """For feedback that was sent to an alias, about a reply that `writer` wrote."""
        if (named := self._fleet.names.aliases.get(alias)) is None or not (split := named.split):
            return
        sides = (named.target, split.candidate)
        wrote = [writer in self._fleet.names.blends.get(id, [id]) for id in sides]
        if sum(wrote) == 1:  # or nobody can tell the side
            seen = partial(_Seen, alias, split.salt, split.share, wrote[1])
            self.counts.add(seen("thumbs_up" if is_up else "thumbs_down"))
            if not is_up:
                self.counts.add(seen("feedback", voter))

    async def end_deserted(self) -> None:
        """Those whose candidate has been deactivated or torn down."""

        def end(session: Session, name: str) -> None:
            row = session.get(AliasRow, name)
            gone = find(session, row.canary.candidate) if row and row.canary else None
            if row and gone and gone.status != "deployed":
                end_canary(session, row, None, f"{gone.id} is {gone.status}.")

        names = self._fleet.names
        for name, alias in names.aliases.items():
            if alias.split and names.entries[alias.split.candidate].status != "deployed":
                await self._db.write(end, name)


def end_canary(session: Session, row: AliasRow, user: str | None, reason: str) -> None:
    assert row.canary is not None
    summary = f"The canary of {row.canary.candidate} on {row.name} was rolled back."
    add_log(session, row.canary.candidate, f"{summary} {reason}".strip(), "WARNING")
    clear_canary(session, row)
    note_change(session, row, user, "rolled back", row.submission_id, summary, reason)


def report_on(baseline: str, canary: Canary) -> CanaryReport:
    old, new = map(_side, (baseline, canary.candidate), canary.counts)
    return CanaryReport(
        share=canary.share,
        started=datetime.fromtimestamp(canary.started, UTC),
        baseline=old,
        candidate=new,
        slow_seconds=canary.slow_seconds,
        evidence={
            each: evidence_of_harm(
                canary.share / 100, old.troubled_users[each], new.troubled_users[each]
            )
            for each in TROUBLES
        },
        evidence_needed=EVIDENCE_NEEDED,
    )


def _write(session: Session, seen: Counter[_Seen]) -> None:
    for name in {each.alias for each in seen}:
        if (row := session.get(AliasRow, name)) is None or (canary := row.canary) is None:
            continue
        counts = tuple(map(Counter[str], canary.counts))
        for each, amount in seen.items():
            if (each.alias, each.salt, each.share) == (name, canary.salt, canary.share):
                is_trouble = each.user_hash is not None
                counts[each.is_candidate][each.what] += (
                    _is_new(session, each) if is_trouble else amount
                )
        slow, latencies = canary.slow_seconds, _latencies(counts[0])
        if slow is None and sum(latencies.values()) >= REQUESTS_BEFORE_TIMING:
            slow = max(SLOW_FACTOR * (_quantile(latencies, 0.9) or 0), LEAST_SLOW_SECONDS)
        row.canary = canary.model_copy(
            update={"counts": tuple(map(dict, counts)), "slow_seconds": slow}
        )
        if reason := _verdict(report_on(row.submission_id, row.canary)):
            end_canary(session, row, None, reason)


def _is_new(session: Session, seen: _Seen) -> bool:
    key = {"salt": seen.salt, "trouble": seen.what, "user_hash": seen.user_hash}
    if is_new := session.get(TroubledUserRow, key) is None:
        session.add(TroubledUserRow(**key))
    return is_new


def _verdict(report: CanaryReport) -> str | None:
    worst = max(TROUBLES, key=report.evidence.__getitem__)
    if report.evidence[worst] < EVIDENCE_NEEDED:
        return None
    new, old = report.candidate.troubled_users[worst], report.baseline.troubled_users[worst]
    return (
        f"With {report.share:g}% of the users, it had {new} of the {new + old} "
        f"who {_WORDING[worst]}."
    )


def _side(id: str, counts: Mapping[str, int]) -> CanarySide:
    latencies = _latencies(counts)
    return CanarySide(
        submission_id=id,
        errors=counts.get("failures", 0),
        latency_p50=_quantile(latencies, 0.5),
        latency_p90=_quantile(latencies, 0.9),
        troubled_users={each: counts.get(each, 0) for each in TROUBLES},
        **{name: counts.get(name, 0) for name in ("requests", "thumbs_up", "thumbs_down")},
    )


def _latencies(counts: Mapping[str, int]) -> dict[float, int]:
    """Requests, by their seconds."""
    buckets = {int(name[5:]): count for name, count in counts.items() if name.startswith("took ")}
    return {2 ** (each / _BUCKETS_A_DOUBLING): buckets[each] for each in sorted(buckets)}


def _quantile(latencies: Mapping[float, int], share: float) -> float | None:
    wanted = share * sum(latencies.values())
    so_far = zip(latencies, accumulate(latencies.values()), strict=True)
    return next((seconds for seconds, count in so_far if count >= wanted), None)
