"""Forward passes of any transformers model, the state that they leave, and a cache of those."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from paddock.engine.tensors import Floats
from paddock.telemetry import get_logger
from paddock.text.splice import shared_length

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
_PROBE_TOKENS = 12
_MAX_STATES = 64  # a recurrent model's state is large, however short its text

log = get_logger(__name__)


@dataclass(eq=False)
class State:
    """What the model has read: a batch of texts of one length."""

    rows: list[list[int]] = field(default_factory=lambda: [[]])
    cache: Any = None

    @property
    def length(self) -> int:
        return len(self.rows[0])

    @property
    def layers(self) -> list[Any]:
        return list(getattr(self.cache, "layers", ()))

    @property
    def can_rewind(self) -> bool:
        """A sliding window or a recurrent layer forgets what came before."""
        return bool(self.layers) and all(type(layer) is DynamicLayer for layer in self.layers)

    def fork(self, length: int | None = None) -> "State":
        """A copy that can go its own way, from `length` tokens if it `can_rewind`."""
        # These two kinds replace their tensors and never write to them, so copies can share.
        shared = {
            id(tensor): tensor
            for layer in self.layers
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
            for tensor in (layer.keys, layer.values)
        }
        forked = State([row[:length] for row in self.rows], copy.deepcopy(self.cache, shared))
        if forked.length < self.length:
            forked.cache.crop(forked.length - self.length)
        return forked

    def select(self, rows: Sequence[int]) -> None:
        """Drop or repeat rows."""
        self.rows = [self.rows[row].copy() for row in rows]
        if self.cache is not None:
            self.cache.reorder_cache(torch.tensor(rows))


class Runner:
    """Architectures differ in what their caches allow, so it tries this one's before trusting it.

    Without a cache that passes, every pass reads the whole text again.
    """

    def __init__(self, model: Any, width: int, *, is_classifier: bool) -> None:
        self.token_bytes = 0  # in the KV cache
        self._model, self._width, self._is_classifier = model, width, is_classifier
        accepted = inspect.signature(model.forward).parameters
        self._trims_logits = "logits_to_keep" in accepted and not is_classifier
        self._cache_keyword = next((name for name in _CACHE_KEYWORDS if name in accepted), None)
        if self._cache_keyword and not self._cache_works():
            self._cache_keyword = None

    @property
    def has_cache(self) -> bool:
        return self._cache_keyword is not None

    @torch.no_grad()
    def run(self, state: State, tokens: Sequence[Sequence[int]], outputs: int) -> Floats:
        """Append `tokens` to the rows. Returns the last logits, as [row, output, id]."""
        for row, more in zip(state.rows, tokens, strict=True):
            row.extend(more)
        options: dict[str, Any] = {"logits_to_keep": outputs} if self._trims_logits else {}
        if self._cache_keyword:
            options |= {self._cache_keyword: state.cache, "use_cache": True}
        ids = torch.tensor(tokens if self._cache_keyword else state.rows, device=self._model.device)
        result = self._model(input_ids=ids, return_dict=True, **options)
        if self._cache_keyword:
            state.cache = next((result[name] for name in _CACHE_KEYWORDS if name in result), None)
        logits = result.logits[:, None] if self._is_classifier else result.logits[:, -outputs:]
        floats: Floats = logits[..., : self._width].float().cpu().contiguous().numpy()
        return floats

    def _cache_works(self) -> bool:
        vocabulary = len(self._model.get_input_embeddings().weight)
        ids = [(7 + 37 * place) % min(vocabulary, 250) for place in range(_PROBE_TOKENS)]
        rows = 1 if self._is_classifier else 2
        try:
            whole, state = self.run(State(), [ids], 1), State()
            self.run(state, [ids[:5]], 1)
            self.run(state.fork(), [ids[:3]], 1)  # which must leave the original as it was
            self.run(state, [ids[5:-1]], 1)
            state.select([0] * rows)
            pieced = self.run(state, [ids[-1:]] * rows, 1)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # each architecture refuses in its own way
            log.info("the cache cannot be resumed", cause=repr(error)[:200])
            return False
        tensors = (
            getattr(layer, part, None) for layer in state.layers for part in ("keys", "values")
        )
        held = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        self.token_bytes = held // (rows * _PROBE_TOKENS)
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.1
        return state.cache is not None and bool(
            np.abs(pieced - whole).mean() <= tolerance * max(whole.std(), 1)
        )


class PrefixCache:
    """The states of recent prompts, kept for the requests that begin the same way.

    Every state in it, and every one that it gives out, ends at the end of a block.
    """

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._salts: dict[State, str] = {}  # the least recently used first
        self.tokens = 0

    def find(self, tokens: list[int], salt: str) -> State:
        """A state of the longest start of `tokens` that is known."""
        best = max(self._states(salt), key=lambda state: self._usable(state, tokens), default=None)
        if best is None or not (length := self._usable(best, tokens)):
            return State()
        self._salts[best] = self._salts.pop(best)
        return best.fork(length)

    def add(self, state: State, salt: str) -> None:
        tokens, known = state.rows[0], self._states(salt)
        if not tokens or any(self._usable(each, tokens) == len(tokens) for each in known):
            return
        for each in known:
            if self._usable(state, each.rows[0]) == each.length:
                del self._salts[each]
        self._salts = dict([*self._salts.items()][1 - _MAX_STATES :]) | {state.fork(): salt}
        self.tokens = sum(each.length for each in self._salts)

    def shrink_to(self, tokens: int) -> None:
        while self.tokens > tokens:
            del self._salts[oldest := next(iter(self._salts))]
            self.tokens -= oldest.length

    def _states(self, salt: str) -> list[State]:
        return [state for state, own in self._salts.items() if own == salt]

    def _usable(self, state: State, tokens: list[int]) -> int:
        length = shared_blocks([state.rows[0], tokens], self._block_tokens)
        return length if length == state.length or state.can_rewind else 0


def shared_blocks(texts: Sequence[list[int]], block_tokens: int) -> int:
    """The length of their common beginning, down to a whole number of blocks."""
    length = min(shared_length(texts[0], text) for text in texts)
    return length - length % block_tokens
