"""Decisions in the shapes of TypeSafe's API, so that its official client works unchanged."""

from typing import Any

from fastapi import APIRouter
from pydantic import ConfigDict, Field

from paddock.api.decisions import Asking, ask, check_count
from paddock.api.routing import JsonRoute, RequestContext
from paddock.serving.questions import NoulQuestion, ScoreQuestion, TypedQuestion

router = APIRouter(tags=["Decisions"], route_class=JsonRoute)

_CLIENT_DEFAULT_MODEL = "jev-latest"  # what typesafe-sdk sends when its user names no model


class SystemOneRequest(Asking):
    model_config = ConfigDict(extra="forbid")

    questions: dict[str, TypedQuestion] = Field(min_length=1, fail_fast=True)


@router.post("/v1/systemone")
async def system_one(body: SystemOneRequest, context: RequestContext) -> dict[str, Any]:
    """Named choice, score and noul (yes or no) questions about one state."""
    check_count(context, len(body.questions))
    deployment = context.resolve(None if body.model == _CLIENT_DEFAULT_MODEL else body.model)
    # The client allows a single option, which leaves the model nothing to decide.
    questions = [q.to_question(name) for name, q in body.questions.items() if len(q.options()) > 1]
    decisions = (await ask(context, deployment, body, questions)).decisions if questions else ()
    decided = {decision.id: decision.probabilities for decision in decisions}
    return {
        "model": deployment.name,
        "answers": {
            name: _answer(question, decided.get(name, (1.0,)))
            for name, question in body.questions.items()
        },
        "usage": {"input_tokens": context.exchange.prompt_tokens, "output_tokens": 0},
    }


def _answer(question: TypedQuestion, probabilities: tuple[float, ...]) -> dict[str, Any]:
    by_id = {option.id: p for option, p in zip(question.options(), probabilities, strict=True)}
    if isinstance(question, NoulQuestion):
        return {"type": question.type, "noul": by_id["yes"]}
    answer = {"type": question.type, "confidence": max(probabilities), "probabilities": by_id}
    if isinstance(question, ScoreQuestion):
        return answer | {
            "score": sum(level * p for level, p in enumerate(probabilities)),
            "legend": dict(zip(by_id, question.criteria, strict=True)),
        }
    return answer | {"choice": max(by_id, key=by_id.__getitem__)}
