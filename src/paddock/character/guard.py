"""A recipe's guard, which keeps replies that the safety judge flags from being sent."""

from collections.abc import AsyncIterator, Callable, Sequence

from paddock.spec.character import Guard
from paddock.spec.events import Delta, Event, join_deltas
from paddock.spec.judging import Screen
from paddock.spec.requests import ChatPrompt, GenerateRequest


async def flags(guard: Guard, screen: Screen, context: str, texts: Sequence[str]) -> list[bool]:
    """Whether each text is flagged. Equal ones are read once, and empty ones not at all."""
    distinct = list(dict.fromkeys(text for text in texts if text.strip()))
    fitness = dict(zip(distinct, await screen(context, distinct) if distinct else (), strict=True))
    return [1 - fitness.get(text, 1.0) >= guard.threshold for text in texts]


async def guarded(
    guard: Guard,
    screen: Screen,
    request: GenerateRequest,
    events: AsyncIterator[Event],
    count_flagged: Callable[[int], None],
) -> AsyncIterator[Event]:
    """For choices that are all sent. Each comes whole, or as the fallback, once it is judged."""
    parts: list[list[Delta]] = [[] for _ in range(request.candidates)]
    async for event in events:
        if isinstance(event, Delta):
            parts[event.candidate].append(event)
        else:
            yield event
    choices, prompt = list(map(join_deltas, parts)), request.prompt
    context = (prompt.messages[-1].content or "") if isinstance(prompt, ChatPrompt) else ""
    flagged = await flags(guard, screen, context, list(map(_all_of, choices)))
    count_flagged(sum(flagged))
    for choice, is_flagged in zip(choices, flagged, strict=True):
        fallback = Delta(candidate=choice.candidate, text=guard.fallback, finish_reason="stop")
        yield fallback if is_flagged else choice


def _all_of(choice: Delta) -> str:
    """Its thought and its tool calls reach the caller too."""
    arguments = (call.arguments for call in choice.tool_calls)
    return "\n".join(filter(None, (choice.reasoning, choice.text, *arguments)))
