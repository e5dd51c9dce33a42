"""What a submission's record and its leaderboard row say about its battles."""

from collections.abc import Mapping, Sequence
from typing import Any

from paddock.arena.eligibility import ineligible_reason
from paddock.spec.arena import Rating


def standing(
    fields: Mapping[str, Any], rating: Rating | None, rules: Sequence[str]
) -> dict[str, Any]:
    """`fields` are those of its record, which the rules may also test."""
    alone = (each for each in fields.get("latencies") or () if each["batch_size"] == 1)
    facts = {
        "num_battles": rating.num_battles if rating else 0,
        "num_wins": rating.num_wins if rating else 0,
        "win_ratio": rating and rating.num_wins / rating.num_battles,
        "celo_rating": rating and rating.rating,
        "celo_ci_low": rating and rating.ci_low,
        "celo_ci_high": rating and rating.ci_high,
        "provisional": rating and rating.provisional,
        "latency_p50": next((each["latency_p50"] for each in alone), None),
    }
    return facts | {"ineligible_reason": ineligible_reason({**fields, **facts}, rules)}
