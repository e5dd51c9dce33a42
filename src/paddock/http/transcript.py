"""What a request asked of its model and was told, in case it is to be stored as a turn."""

from collections import defaultdict
from dataclasses import dataclass, field

from pydantic import BaseModel

from paddock.spec.character import CharacterReply
from paddock.spec.events import Delta, join_deltas
from paddock.spec.requests import ToolCall
from paddock.spec.turns import Answer, TurnCandidate, TurnKind


@dataclass(repr=False)
class Transcript:
    kind: TurnKind
    request: BaseModel
    seed: int | None
    user: object = None
    metadata: object = None
    store: bool = False  # the request asked for that
    flagged: int = 0  # choices in whose place a guard sent its fallback
    _deltas: defaultdict[int, list[Delta]] = field(default_factory=lambda: defaultdict(list))
    _chosen: CharacterReply | None = None

    def hear(self, event: object) -> None:
        if isinstance(event, CharacterReply):
            self._chosen = event
        elif isinstance(event, Delta):
            light = event.model_copy(update={"logprobs": ()}) if event.logprobs else event
            self._deltas[event.candidate].append(light)

    def answer(self, model: str) -> Answer | None:
        """As far as it went. None if nothing was said."""
        if chosen := self._chosen:
            return Answer(
                model=model,
                reply=chosen.model_output,
                candidates=tuple(TurnCandidate(**dict(each)) for each in chosen.candidates),
                model_input=chosen.model_input,
                flagged=chosen.flagged,
            )
        said = tuple(_candidate(join_deltas(self._deltas[n])) for n in sorted(self._deltas))
        if not said:
            return None
        return Answer(model=model, reply=said[0].text, candidates=said, flagged=self.flagged)


def _candidate(whole: Delta) -> TurnCandidate:
    return TurnCandidate(
        text=whole.text,
        finish_reason=whole.finish_reason,
        reasoning=whole.reasoning,
        tool_calls=tuple(
            ToolCall(id=call.id or "", name=call.name or "", arguments=call.arguments)
            for call in whole.tool_calls
        ),
    )
