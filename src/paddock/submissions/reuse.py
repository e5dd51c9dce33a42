"""What a new submission shares with an earlier one: its request, its terms or its files."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from paddock.db.submissions import ALIVE
from paddock.db.tables import Results, SubmissionRow
from paddock.errors import ConflictError
from paddock.quantize.orders import build_options
from paddock.settings import Settings
from paddock.spec.keys import Caller
from paddock.spec.model_folders import files_elsewhere, local_folder
from paddock.spec.submission import DEFAULT_REWARD_MODEL, Submission

REMEMBERED_REQUESTS = 100  # a user's newest submissions, whose idempotency keys are recognized


def only_once(
    add: Callable[[Session], SubmissionRow], caller: Caller, key: str | None, route: str
) -> Callable[[Session], str]:
    """A request that repeats an earlier one's idempotency key gets the id that that one made."""
    mark = key and hashlib.sha256(ascii((route, key)).encode()).hexdigest()
    table = SubmissionRow
    own = select(table.id, table.results).filter_by(owner=caller.user)
    recent = own.order_by(table.number.desc()).limit(REMEMBERED_REQUESTS)

    def find_or_add(session: Session) -> str:
        for id, results in session.execute(recent).all() if mark else ():
            if results.request_mark == mark:
                return str(id)
        row = add(session)
        if mark:
            row.results = row.results.updated(Results(request_mark=mark))
        return row.id

    return find_or_add


def fingerprint(
    settings: Settings, submission: Submission, purpose: str | None, caller: Caller
) -> str:
    """It is equal where two ask for the same thing, so that one can stand for the other."""
    is_public = purpose is not None and submission.hf_auth_token is None
    options, label = build_options(settings, submission), settings.reward_label
    folder = folder_of(submission)
    ignored = {"quantization", "backend", *(["model_repo"] if folder else [])}
    facts = (
        purpose,
        None if is_public else caller.user,
        submission.model_dump_json(exclude=ignored, exclude_defaults=True),
        options.model_dump_json(exclude={"threads"}, exclude_defaults=True),
        None if purpose else reward_model_of(settings, submission),
        _listing_of(folder) if folder else None,
        *([label] if label and not purpose else []),
    )
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def newest_alive(session: Session, wanted: str) -> SubmissionRow | None:
    query = select(SubmissionRow).filter_by(fingerprint=wanted)
    alive = query.where(SubmissionRow.status.in_(ALIVE))
    return session.scalar(alive.order_by(SubmissionRow.number.desc()).limit(1))


def reward_model_of(settings: Settings, submission: Submission) -> str | None:
    is_default = submission.reward_model == DEFAULT_REWARD_MODEL
    return settings.reward_model if is_default else submission.reward_model


def folder_of(submission: Submission) -> Path | None:
    return None if submission.upload or submission.remote else local_folder(submission.model_repo)


def _listing_of(folder: Path) -> object:
    """It changes when a file does, and takes no time to read."""
    try:
        paths = {path.name: path for path in sorted(folder.iterdir())} | files_elsewhere(folder)
        files = {name: path.stat() for name, path in paths.items() if path.is_file()}
    except OSError:  # the download stage says what is wrong
        files = {}
    return str(folder), [(name, each.st_size, each.st_mtime_ns) for name, each in files.items()]


def has_only_weights(row: SubmissionRow) -> bool:
    """Its artifact is all that is left of its upload."""
    return bool(row.spec["upload"] and row.prepared and row.artifact_key and not row.upload_key)


def inherit_files(row: SubmissionRow, earlier: SubmissionRow, *, is_same: bool) -> None:
    """A failed submission hands its files on, so that they count once against the quotas."""
    has_failed = earlier.status == "failed"
    has_weights = has_only_weights(earlier) if has_failed else earlier.status in ALIVE
    if is_same and has_weights and earlier.prepared:
        row.prepared, row.artifact_key = earlier.prepared, earlier.artifact_key
        row.fingerprint = None  # its folder may have changed since those weights were made
    elif not row.spec["upload"] or row.spec["upload"] != earlier.spec["upload"]:
        return
    elif earlier.upload_key and earlier.status != "torndown":
        row.upload_key, row.artifact_key = earlier.upload_key, earlier.artifact_key
    else:
        raise upload_is_gone(earlier)
    if has_failed:
        earlier.upload_key = earlier.artifact_key = None


def upload_is_gone(row: SubmissionRow) -> ConflictError:
    return ConflictError(
        f"{row.id} no longer has its upload, which goes when a model is deployed, resubmitted or "
        "torn down. Submit the folder again.",
        param="upload",
    )
