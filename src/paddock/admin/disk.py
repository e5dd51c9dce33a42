"""What takes a server's disk, and what of that can be fetched or made again."""

import dataclasses
import glob
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from huggingface_hub import constants, scan_cache_dir
from sqlalchemy import inspect, select
from sqlalchemy.orm import Session

from paddock.artifacts.folder_store import FolderStore
from paddock.artifacts.home import Home
from paddock.artifacts.store import Store, open_store
from paddock.db.database import SNAPSHOT_SUFFIX
from paddock.db.engines import parse_url, sqlite_file
from paddock.db.identity import claimant_name
from paddock.db.opening import existing_database
from paddock.db.submissions import ALIVE, KEEPS_FILES
from paddock.db.tables import IdentityRow, Json, StoredRow, SubmissionRow
from paddock.quantize.orders import PreparedModel
from paddock.settings import Settings
from paddock.spec.quantization import base_key, keys_needed


@dataclasses.dataclass(frozen=True)
class Item:
    kind: Literal[
        "database", "artifact", "upload", "copy", "download", "scratch", "snapshot", "claim"
    ]
    name: str
    place: str
    nbytes: int
    submissions: dict[str, str]  # the statuses of those that need it
    remove: Callable[[], None] | None = None  # for what is spare


class _User(NamedTuple):
    id: str
    status: str
    keeps_files: bool
    artifact_key: str | None
    upload_key: str | None
    repo: str | None
    prepared: PreparedModel | None


def survey(settings: Settings, *, sole_database: bool = False) -> list[Item]:
    """Largest first. The server may be running.

    With `sole_database`, other databases' claims on the store are taken to be stale, and spare.
    """
    home, url = Home(settings.home), parse_url(settings.database_url, settings.home)
    store = open_store(settings.artifact_url or home.artifacts, home.cache)
    copies = FolderStore(home.cache)
    cached = copies.keys()  # first, so that a copy made meanwhile is not taken for a spare one
    claims = store.claims()
    with existing_database(url) as db, db.reading() as session:
        users = _users(session)
        stored = dict(session.execute(select(StoredRow.key, StoredRow.nbytes)).all())
        is_upgraded = inspect(session.connection()).has_table(IdentityRow.__tablename__)
        own_name = claimant_name(session, store.url) if is_upgraded else None
    needs: dict[str | None, dict[str, str]] = {}
    for user in users:
        if user.keeps_files:
            for key in (*keys_needed(user.artifact_key), user.upload_key):
                needs.setdefault(key, {})[user.id] = user.status
        if user.prepared and user.artifact_key in stored:
            stored[user.artifact_key] = user.prepared.artifact_bytes
            if (base := base_key(user.artifact_key)) in stored:
                stored[base] = user.prepared.base_bytes or 0

    items = list(_downloads(home, users))
    for key, nbytes in stored.items():
        kind: Literal["upload", "artifact"] = "upload" if key.startswith("upload-") else "artifact"
        items.append(Item(kind, key, store.url, nbytes, needs.get(key, {})))
    for key, claimants in claims.items():
        if others := claimants - {own_name}:
            drop = partial(_drop_claims, store, key, others, is_needed=key in stored)
            whose = dict.fromkeys(others, "another database")
            items.append(Item("claim", key, store.url, 0, whose, drop if sole_database else None))
    for key in cached:
        users_of = needs.get(key, {}).items()
        active = {id: status for id, status in users_of if status in ("pending", "deployed")}
        remove = None if active else partial(copies.delete, key)
        items.append(Item("copy", key, copies.url, _size(copies.path(key)), active, remove))
    if file := sqlite_file(url):
        nbytes = sum(_size(file.with_name(file.name + end)) for end in ("", "-wal"))
        items.append(Item("database", file.name, str(file.parent), nbytes, {}))
        for each in file.parent.glob(f"{glob.escape(file.name)}.*{SNAPSHOT_SUFFIX}"):
            items.append(Item("snapshot", each.name, str(file.parent), _size(each), {}))
    work = {"work in progress": home.folder / "scratch", "paddock compare": home.comparisons}
    for name, folder in work.items():
        if nbytes := _size(folder):
            items.append(Item("scratch", name, str(folder), nbytes, {}))
    return sorted(items, key=lambda item: -item.nbytes)


def _drop_claims(store: Store, key: str, claimants: set[str], *, is_needed: bool) -> None:
    for claimant in claimants:
        store.release(key, claimant)
    if not is_needed and key not in store.claims():
        store.delete(key)


def _users(session: Session) -> list[_User]:
    table = SubmissionRow
    keys = (table.id, table.status, KEEPS_FILES, table.artifact_key, table.upload_key)
    rows = session.execute(select(*keys, table.spec, table.prepared).order_by(table.number))
    return [_User(*row[:5], _repo(row.spec), row.prepared) for row in rows]


def _repo(spec: Json) -> str | None:
    """Nothing is ever downloaded for a blend or a remote model."""
    return None if spec.get("remote") else spec.get("model_repo")


def _downloads(home: Home, users: list[_User]) -> Iterator[Item]:
    """Other tools share the Hub's cache, so a commit is spare only if Paddock fetched all of it.

    Nothing is spare while a submission waits: it may be an adapter, for any of these models.
    """
    root = Path(constants.HF_HUB_CACHE).expanduser()
    if not root.is_dir():
        return
    cache = scan_cache_dir(root)
    waiting = {u.id: u.status for u in users if u.status in ALIVE and u.repo and not u.prepared}
    for repo in (each for each in cache.repos if each.repo_type == "model"):
        own = {
            each.commit_hash
            for each in repo.revisions
            if (fetched := home.downloaded(each.commit_hash))
            and fetched
            >= {str(file.file_path.relative_to(each.snapshot_path)) for file in each.files}
        }
        spare = set() if waiting else own
        deletion = dataclasses.replace(cache, repos=frozenset([repo])).delete_revisions(*spare)
        freed = deletion.expected_freed_size
        item = partial(Item, "download", repo.repo_id, str(root))
        if spare:
            yield item(freed, {}, partial(_delete_download, home, deletion.execute, spare))
        if len(spare) < len(repo.revisions) and (own or any(u.repo == repo.repo_id for u in users)):
            yield item(repo.size_on_disk - freed, waiting)


def _delete_download(home: Home, delete: Callable[[], None], commits: set[str]) -> None:
    for commit in commits:
        home.forget_download(commit)
    delete()


def _size(path: Path) -> int:
    total = 0
    for each in (path, *path.rglob("*")):
        with suppress(OSError):  # a running server has just removed it
            total += each.stat().st_size if each.is_file() and not each.is_symlink() else 0
    return total
