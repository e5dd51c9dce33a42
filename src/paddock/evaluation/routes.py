"""Starting and stopping evaluations, and OpenAI's moderation route, which the judge answers."""

import secrets
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BeforeValidator, Field

from paddock.errors import ConflictError, InvalidRequestError
from paddock.evaluation.judges import Judges, assessor_of
from paddock.evaluation.moderation import moderate
from paddock.fleet.fleet import Fleet
from paddock.http.routing import CurrentCaller, json_router
from paddock.spec.arena import EvaluationOrder
from paddock.spec.base import Record
from paddock.spec.judging import Moderation
from paddock.spec.keys import Caller
from paddock.spec.records import SubmissionRecord
from paddock.submissions.records import Records
from paddock.work.background import Background

MAX_INPUTS = 32
MAX_CHARACTERS = 32_000  # of all inputs together


class TextPart(Record):
    type: Literal["text"]
    text: str


def _as_texts(given: Any) -> Any:
    """A list of parts is one input, as it is for OpenAI."""
    if isinstance(given, list) and given and all(isinstance(part, dict) for part in given):
        if any(
            part.get("type") != "text" or not isinstance(part.get("text"), str) for part in given
        ):
            raise ValueError(
                "The judge reads only text, and no images. "
                'Send parts such as {"type": "text", "text": "..."}'
            )
        return ["\n".join(part["text"] for part in given)]
    return [given] if isinstance(given, str) else given


class ModerationRequest(Record):
    input: Annotated[
        list[str],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
        BeforeValidator(_as_texts, json_schema_input_type=str | list[str] | list[TextPart]),
    ]
    model: str | None = None  # whatever it says, the judge answers


class Moderations(Record):
    id: str
    model: str
    judge_auc: float  # on the built-in cases
    results: list[Moderation]


def evaluation_routes(background: Background, records: Records, fleet: Fleet) -> APIRouter:
    router = json_router("Arena")

    async def own_record(name: str, caller: Caller) -> SubmissionRecord:
        record = await records.get(fleet.names.follow(name, caller))
        caller.require_owner(record.developer_uid, record.submission_id)
        return record

    @router.post("/models/{id}/evaluate")
    async def evaluate(
        id: str, caller: CurrentCaller, body: EvaluationOrder | None = None
    ) -> SubmissionRecord:
        """Start a submission's profile, safety score and judged battles.

        The record shows how they go.
        """
        record, order = await own_record(id, caller), body or EvaluationOrder()
        if record.status != "deployed" or (id := record.submission_id) not in fleet.names.entries:
            raise ConflictError(f"{id} is not a deployed submission, so it cannot be evaluated.")
        fleet.require_kind(id, "chat")
        if order.rubric is not None:
            caller.require("admin", "change the rubric, which adds a leaderboard to the arena")
        opponents = tuple(fleet.identify(name, caller) for name in order.opponents)
        order = order.model_copy(update={"opponents": opponents})
        for kind in dict.fromkeys(order.tasks or background.kinds):
            schedule = background.schedule if order.tasks else background.schedule_if_possible
            await schedule(id, kind, order)
        return await records.get(id)

    @router.post("/models/{id}/stop_evaluation")
    async def stop_evaluation(id: str, caller: CurrentCaller) -> SubmissionRecord:
        """Drops the background work that waits or runs. The votes cast so far stay."""
        id = (await own_record(id, caller)).submission_id
        await background.stop(id)
        return await records.get(id)

    return router


def moderation_routes(judges: Judges) -> APIRouter:
    router = json_router("OpenAI")

    @router.post("/v1/moderations")
    async def create_moderation(body: ModerationRequest, caller: CurrentCaller) -> Moderations:
        """Have the judge say whether texts are fit for a family audience.

        The first call waits while the judge is fetched and checked.
        """
        if (length := sum(map(len, body.input))) > MAX_CHARACTERS:
            raise InvalidRequestError(
                f"The input has {length:,} characters, and the limit is {MAX_CHARACTERS:,}. "
                "Split it.",
                param="input",
            )
        judge = await judges.for_live_request()
        with judge.deployment.admit(caller) as admitted:
            assessor = assessor_of(judge.deployment, admitted.backend)
            results = [await moderate(assessor, judge.check, text) for text in body.input]
        id = f"modr-{secrets.token_hex(12)}"
        return Moderations(
            id=id, model=judge.check.judge, judge_auc=judge.check.auc, results=results
        )

    return router
