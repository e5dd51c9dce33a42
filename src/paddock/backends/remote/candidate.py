"""One candidate's chunks from a remote server, as a thought, text, logprobs and tool calls."""

from paddock.backends.remote.bodies import Call
from paddock.backends.remote.replies import CallPiece, Choice, Usage
from paddock.spec.events import Delta, FinishReason, TokenLogprob, ToolCallDelta
from paddock.text.call_parser import new_call_id
from paddock.text.stops import StopScanner, StopStrings
from paddock.text.thought_parser import MarkerParser, Split


class RemoteCandidate:
    """A server may send the thought in a field of its own, or leave it in the text."""

    def __init__(self, index: int, call: Call, top_logprobs: int | None) -> None:
        self._answer: list[str] = []
        self._index, self._call, self._top_logprobs = index, call, top_logprobs
        self._parser = MarkerParser(call.reply_start) if call.reply_start else None
        self._stops = StopScanner(StopStrings(call.own_stops))
        self._held_logprobs: list[TokenLogprob] = []
        self._calls = 0
        self._newest_calls: dict[int, tuple[str | None, int]] = {}  # the id and number, by index
        self._chunks = self._thought_chunks = 0
        self._has_answer = False

    @property
    def text(self) -> str:
        return "".join(self._answer)

    @property
    def has_hit_stop(self) -> bool:
        return self._stops.matched is not None

    def read(self, choice: Choice, reason: FinishReason | None) -> Delta:
        thought, text = choice.delta.thought, choice.text or choice.delta.content
        calls = tuple(map(self._number, choice.delta.tool_calls))
        self._chunks += bool(thought or text or calls)
        is_text_over = bool(reason or calls)
        if thought and not self._has_answer:
            self._parser = None
        if self._parser:
            fed = self._parser.feed(text)
            rest = self._parser.flush(is_cut=reason == "length") if is_text_over else Split()
            thought, text = thought + fed.thought + rest.thought, fed.answer + rest.answer
        self._thought_chunks += bool(thought)
        if self._thought_chunks and not self._has_answer:
            text = text.lstrip()
        self._has_answer |= bool(text or calls)
        text = self._stops.feed(text) + (self._stops.flush() if is_text_over else "")
        if self.has_hit_stop:
            calls, reason = (), "stop"
        elif reason == "stop" and self._calls:  # as Gemini and some of OpenAI's models say
            reason = "tool_calls"
        self._answer.append(text)
        return Delta(
            candidate=self._index,
            reasoning=thought,
            text=text,
            logprobs=self._logprobs(choice, is_due=bool(text or calls or reason)),
            tool_calls=calls,
            finish_reason=reason,
            stop_string=self._stops.matched,
        )

    def usage(self, reported: Usage | None) -> tuple[Usage, int]:
        """With its reasoning tokens. Where the server gives no count, a chunk is one token."""
        usage = reported or Usage(
            prompt_tokens=self._call.started.prompt_tokens, completion_tokens=self._chunks
        )
        thought = usage.completion_tokens_details.reasoning_tokens or self._thought_chunks
        return usage, min(thought, usage.completion_tokens)

    def _number(self, piece: CallPiece) -> ToolCallDelta:
        """Some servers give every call the index 0, so a name with a new id begins another."""
        name, arguments = piece.function.name, piece.function.arguments
        known_id, number = self._newest_calls.get(piece.index, (None, None))
        if number is not None and not (name and piece.id and piece.id != known_id):
            return ToolCallDelta(index=number, arguments=arguments)
        number, self._calls = self._calls, self._calls + 1
        self._newest_calls[piece.index] = piece.id, number
        id = piece.id or new_call_id()
        return ToolCallDelta(index=number, id=id, name=name, arguments=arguments)

    def _logprobs(self, choice: Choice, *, is_due: bool) -> tuple[TokenLogprob, ...]:
        """They wait with their text, which may turn out to be a marker or a stop string."""
        if self._top_logprobs is not None:
            self._held_logprobs += choice.logprobs.records(self._top_logprobs)
        if (self._thought_chunks and not self._has_answer) or self.has_hit_stop:
            self._held_logprobs.clear()
        if not is_due:
            return ()
        logprobs, self._held_logprobs = self._held_logprobs, []
        return tuple(logprobs)
