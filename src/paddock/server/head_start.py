"""On a first start, the quantizer's process loads while the front still loads its own code."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from paddock.artifacts.folder_store import FolderStore
from paddock.artifacts.home import Home
from paddock.quantize.orders import PREPARE
from paddock.runtimes.choose import runtime_for
from paddock.runtimes.local.runtime import LocalRuntime
from paddock.runtimes.protocol import Runtime
from paddock.settings import Settings
from paddock.spec.submission import Submission


@asynccontextmanager
async def head_start(
    settings: Settings, models: Sequence[Submission]
) -> AsyncIterator[Runtime | None]:
    """The runtime that has the process, or None if none was started."""
    if settings.runtime != "local" or not _must_store(settings, models):
        yield None
        return
    runtime = runtime_for(settings)
    assert isinstance(runtime, LocalRuntime)
    async with runtime.expecting(PREPARE):
        yield runtime


def _must_store(settings: Settings, models: Sequence[Submission]) -> bool:
    """Only if that is plain without the database, since a needless process slows a restart."""
    if settings.artifact_url or all(model.remote for model in models):
        return False
    with suppress(OSError):  # opening the home will say what is wrong with it
        return not FolderStore(Home(settings.home).artifacts).keys()
    return False
