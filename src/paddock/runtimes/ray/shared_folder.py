"""Finds out at start-up whether the workers can reach a store that is a folder."""

import tempfile

from paddock.artifacts.folder_store import FolderStore
from paddock.artifacts.store import open_store
from paddock.errors import ConfigurationError
from paddock.runtimes.fetching import NODE_FOLDER
from paddock.runtimes.ray.link import Link
from paddock.telemetry import get_logger

_REMEDY = "Mount it at that path on every node, or use --artifact-url s3://BUCKET."

log = get_logger(__name__)


async def check_store_is_shared(link: Link, url: str) -> None:
    store = open_store(url, NODE_FOLDER)
    if not isinstance(store, FolderStore):
        return
    store.prepare()
    with tempfile.NamedTemporaryFile(prefix=".paddock-probe-", dir=store.root) as probe:
        sees: dict[str, bool] = await link.call("agent", "who_sees", probe.name)
    if blind := [node for node, seen in sees.items() if not seen]:
        raise ConfigurationError(
            f"The artifact store is the folder {url}, which {len(blind)} of Ray's {len(sees)} "
            f"worker nodes cannot see, such as {blind[0]}. {_REMEDY}"
        )
    if not sees:
        log.warning(
            f"The artifact store is the folder {url}, and no worker node is up to show that it "
            f"can see it. {_REMEDY}"
        )
