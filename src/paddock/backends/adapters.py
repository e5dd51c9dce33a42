"""A native model with its adapters, which load when asked for and give way to each other."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from paddock.artifacts.manifest import WEIGHTS_FILE
from paddock.artifacts.reader import Artifact
from paddock.backends.native import NativeModel
from paddock.backends.text_backend import TextBackend
from paddock.spec.deployment import BackendStatus
from paddock.spec.requests import Request
from paddock.text.codec import TextCodec
from paddock.text.files import TEXT_FILES

FindAdapter = Callable[[str], Path]  # from a request's `adapter`. It may block.

# What a codec comes to hold: its template's process, and its tokenizer for each byte of the file.
_CODEC_BYTES, _CODEC_BYTES_PER_BYTE = 20 * 2**20, 10


class _Text(NamedTuple):
    """A tokenizer and a template. All the checkpoints of a run have the same, and share them."""

    codec: TextCodec
    backend: TextBackend
    nbytes: int


@dataclass
class _Loaded:
    backend: TextBackend
    text: tuple[str, ...]  # the key of its `_Text`
    nbytes: int
    requests: int = 0


class BaseWithAdapters:
    """A request waits its turn while the adapters that are in use fill their room."""

    def __init__(
        self, model: NativeModel, artifact: Artifact, codec: TextCodec, find: FindAdapter
    ) -> None:
        self._model, self._find = model, find
        self._base, self._base_text = TextBackend(model, codec), _text_key(artifact)
        self._texts = {self._base_text: _Text(codec, self._base, 0)}
        self._loaded: dict[str, _Loaded] = {}  # the least recently used first
        self._room = model.status().info.adapter_bytes
        self._turn = asyncio.Lock()
        self._is_full = False  # then all queue, or those that are loaded could keep a newcomer out
        self._one_is_idle = asyncio.Event()

    @property
    def held_bytes(self) -> int:
        return sum(each.nbytes for held in (self._loaded, self._texts) for each in held.values())

    def call(self, request: Request[Any]) -> AsyncGenerator[Any, None]:
        return self._call(request, request.adapter) if request.adapter else self._base.call(request)

    async def status(self) -> BackendStatus:
        return await self._base.status()

    async def close(self) -> None:
        await self._base.close()
        for name in list(self._loaded):
            await self._unload(name)

    async def _call(self, request: Request[Any], name: str) -> AsyncGenerator[Any, None]:
        # A download holds up nobody else.
        folder = None if name in self._loaded else await asyncio.to_thread(self._find, name)
        async with nullcontext() if name in self._loaded and not self._is_full else self._turn:
            loaded = self._loaded.pop(name, None) or await self._load(name, folder)
            self._loaded[name] = loaded
            loaded.requests += 1
        try:
            async with aclosing(loaded.backend.call(request)) as events:
                async for event in events:
                    yield event
        finally:
            loaded.requests -= 1
            if not loaded.requests:
                self._one_is_idle.set()

    async def _load(self, name: str, folder: Path | None) -> _Loaded:
        artifact = await asyncio.to_thread(lambda: Artifact(folder or self._find(name)))
        key, nbytes = _text_key(artifact), artifact.files[WEIGHTS_FILE].size
        text_bytes = _CODEC_BYTES + _CODEC_BYTES_PER_BYTE * (artifact.nbytes - nbytes)
        # One that is larger than the whole room is served alone.
        while self._loaded and (
            self.held_bytes + nbytes + text_bytes * (key not in self._texts) > self._room
        ):
            if idle := [each for each, loaded in self._loaded.items() if not loaded.requests]:
                await self._unload(idle[0], keep=key)
            else:
                self._one_is_idle.clear()
                self._is_full = True
                try:
                    await self._one_is_idle.wait()
                finally:
                    self._is_full = False
        if text := self._texts.get(key):
            model = self._model.with_adapter(artifact, text.codec.vocabulary_size)
        else:
            codec = await asyncio.to_thread(TextCodec.from_folder, artifact.folder)
            try:
                model = self._model.with_adapter(artifact, codec.vocabulary_size)
            except BaseException:
                codec.close()
                raise
            # It may outlive this adapter, so it must not hold it.
            shared = TextBackend(model, codec).with_model(self._model)
            text = self._texts[key] = _Text(codec, shared, text_bytes)
        return _Loaded(text.backend.with_model(model), key, nbytes)

    async def _unload(self, name: str, keep: tuple[str, ...] = ()) -> None:
        del self._loaded[name]
        wanted = {self._base_text, keep, *(each.text for each in self._loaded.values())}
        for key in self._texts.keys() - wanted:
            await asyncio.to_thread(self._texts.pop(key).codec.close)


def _text_key(artifact: Artifact) -> tuple[str, ...]:
    return tuple(
        artifact.files[name].sha256 if name in artifact.files else "" for name in TEXT_FILES
    )
