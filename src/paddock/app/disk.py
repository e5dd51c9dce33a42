"""What takes a server's disk, and what of that can be fetched or made again."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from huggingface_hub import constants, scan_cache_dir
from sqlalchemy import select
from sqlalchemy.orm import Session

from paddock.artifacts.folder_store import FolderStore
from paddock.artifacts.store import open_store
from paddock.db.base import Json
from paddock.db.engines import parse_url, sqlite_file
from paddock.db.opening import existing_database
from paddock.db.submissions import ALIVE
from paddock.db.tables import StoredRow, SubmissionRow
from paddock.jobs.home import Home
from paddock.settings import Settings


@dataclasses.dataclass(frozen=True)
class Item:
    kind: Literal["database", "artifact", "upload", "copy", "download", "scratch"]
    name: str
    place: str
    nbytes: int
    submissions: dict[str, str]  # the statuses of those that need it
    remove: Callable[[], None] | None = None  # for what is spare


class _User(NamedTuple):
    id: str
    status: str
    artifact_key: str | None
    upload_key: str | None
    repo: str | None
    prepared: Json | None


def survey(settings: Settings) -> list[Item]:
    """Largest first. The server may be running."""
    home, url = Home(settings.home), parse_url(settings.database_url, settings.home)
    store = open_store(settings.artifact_url or home.artifacts, home.cache)
    copies = FolderStore(home.cache)
    cached = copies.keys()  # first, so that a copy made meanwhile is not taken for a spare one
    with existing_database(url) as db, db.reading() as session:
        users = _users(session)
        stored = dict(session.execute(select(StoredRow.key, StoredRow.nbytes)).all())
    needs: dict[str | None, dict[str, str]] = {}
    for user in users:
        if user.status in ALIVE:
            for key in (user.artifact_key, user.upload_key):
                needs.setdefault(key, {})[user.id] = user.status
        if user.prepared and user.artifact_key in stored:
            stored[user.artifact_key] = user.prepared["artifact_bytes"]

    items = list(_downloads(users))
    for key, nbytes in stored.items():
        kind: Literal["upload", "artifact"] = "upload" if key.startswith("upload-") else "artifact"
        items.append(Item(kind, key, store.url, nbytes, needs.get(key, {})))
    for key in cached:
        active = {id: status for id, status in needs.get(key, {}).items() if status != "inactive"}
        remove = None if active else partial(copies.delete, key)
        items.append(Item("copy", key, copies.url, _size(copies.path(key)), active, remove))
    if file := sqlite_file(url):
        nbytes = sum(_size(file.with_name(file.name + end)) for end in ("", "-wal"))
        items.append(Item("database", file.name, str(file.parent), nbytes, {}))
    if nbytes := _size(home.folder / "scratch"):
        items.append(Item("scratch", "work in progress", str(home.folder / "scratch"), nbytes, {}))
    return sorted(items, key=lambda item: -item.nbytes)


def _users(session: Session) -> list[_User]:
    table = SubmissionRow
    keys = (table.id, table.status, table.artifact_key, table.upload_key)
    rows = session.execute(select(*keys, table.spec, table.prepared).order_by(table.number))
    return [_User(*row[:4], _repo(row.spec), row.prepared) for row in rows]


def _repo(spec: Json) -> str | None:
    """Nothing is ever downloaded for a blend or a remote model."""
    return None if spec.get("remote") else spec.get("model_repo")


def _downloads(users: list[_User]) -> Iterator[Item]:
    """Other tools share the Hub's cache, so only the commits that were quantized here are spare."""
    root = Path(constants.HF_HUB_CACHE).expanduser()
    if not root.is_dir():
        return
    cache = scan_cache_dir(root)
    for repo in cache.repos:
        its = [user for user in users if repo.repo_type == "model" and user.repo == repo.repo_id]
        waiting = {u.id: u.status for u in its if u.status in ALIVE and not u.prepared}
        quantized = {user.prepared["revision"] for user in its if user.prepared}
        commits = {each.commit_hash for each in repo.revisions}
        spare = set() if waiting else commits & quantized
        deletion = dataclasses.replace(cache, repos=frozenset([repo])).delete_revisions(*spare)
        freed, item = (
            deletion.expected_freed_size,
            partial(Item, "download", repo.repo_id, str(root)),
        )
        if spare:
            yield item(freed, {}, deletion.execute)
        if its and spare != commits:
            yield item(repo.size_on_disk - freed, waiting)


def _size(path: Path) -> int:
    total = 0
    for each in (path, *path.rglob("*")):
        with suppress(OSError):  # a running server has just removed it
            total += each.stat().st_size if each.is_file() and not each.is_symlink() else 0
    return total
