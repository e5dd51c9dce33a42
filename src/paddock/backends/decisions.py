"""Answers multiple-choice questions from the next-token logits of their labels."""

import math
from collections.abc import Sequence

from paddock.backends.decision_prompts import PosedQuestion
from paddock.backends.protocol import TokenModel
from paddock.spec.decisions import DecideResult, Decision
from paddock.spec.tokens import NextTokenScores


async def decide(
    model: TokenModel, questions: Sequence[PosedQuestion], temperature: float
) -> DecideResult:
    queries = [query for posed in questions for query in posed.rotations]
    scores = await model.score(queries)
    remaining = iter(scores)
    return DecideResult(
        decisions=tuple(
            _decision(posed, [next(remaining) for _ in posed.rotations], temperature)
            for posed in questions
        ),
        computed_tokens=sum(len(query.prompt_ids) for query in queries)
        - sum(score.cached_tokens for score in scores),
    )


def _decision(
    posed: PosedQuestion, scores: Sequence[NextTokenScores], temperature: float
) -> Decision:
    option_ids = tuple(option.id for option in posed.question.options)
    by_label = [_softmax(score.logprobs, temperature) for score in scores]
    # Rotation `shift` gave the first label to option `shift`.
    probabilities = tuple(
        math.fsum(labels[option - shift] for shift, labels in enumerate(by_label)) / len(scores)
        for option in range(len(option_ids))
    )
    mass = math.fsum(math.exp(logprob) for score in scores for logprob in score.logprobs)
    return Decision(
        id=posed.question.id,
        top=option_ids[probabilities.index(max(probabilities))],
        probabilities=probabilities,
        option_ids=option_ids,
        label_mass=min(1.0, mass / len(scores)),
        prompt_sha256=posed.prompt_sha256,
        input_tokens=max(len(query.prompt_ids) for query in posed.rotations),
    )


def _softmax(logits: Sequence[float], temperature: float) -> list[float]:
    highest = max(logits)
    weights = [math.exp((logit - highest) / temperature) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]
