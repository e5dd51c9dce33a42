"""The prompt, given back at the start of each candidate."""

from paddock.backends.logprobs import LOGPROBS_PER_EVENT, describe
from paddock.backends.plan import Plan
from paddock.spec.events import Delta
from paddock.spec.requests import TextPrompt
from paddock.spec.tokens import PromptRead, ScoredToken
from paddock.text.detokenizer import Detokenizer
from paddock.text.tokenizer import Tokenizer


def echo_prompt(plan: Plan, read: PromptRead, tokenizer: Tokenizer) -> list[Delta]:
    prompt, ids = plan.request.prompt, plan.tokens.prompt_ids
    if isinstance(prompt, TextPrompt):
        text = prompt.text
    else:  # not flushed: each candidate may finish a character that the prompt began
        text = "".join(map(Detokenizer(tokenizer).push, ids))
    # Nothing predicts the first token, whether or not it is BOS.
    scores = (ScoredToken(ids[0]), *read.scores) if plan.tokens.score_prompt else ()
    logprobs = tuple(describe(score, tokenizer) for score in scores)
    return [
        Delta(
            candidate=candidate,
            text="" if start else text,
            logprobs=logprobs[start : start + LOGPROBS_PER_EVENT],
        )
        for candidate in range(plan.request.candidates)
        for start in range(0, len(logprobs) or 1, LOGPROBS_PER_EVENT)
    ]
