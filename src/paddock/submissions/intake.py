"""Takes submissions in. The reconciler does the rest."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import delete
from sqlalchemy.orm import Session

from paddock.db import submissions as rows
from paddock.db.database import Database
from paddock.db.tables import SecretRow, StageRow, StoredRow, SubmissionRow
from paddock.errors import ConflictError, ForbiddenError, InvalidRequestError
from paddock.settings import Settings
from paddock.spec.hub_addresses import split_address, with_addresses_read
from paddock.spec.keys import OPERATOR, Caller
from paddock.spec.model_folders import folder_name, is_hub_id
from paddock.spec.submission import DEFAULT_REWARD_MODEL, Blend, Submission
from paddock.submissions.pipeline import REWARD, STAGES
from paddock.submissions.quotas import check_cluster_quota, check_submission_quota
from paddock.submissions.reuse import (
    fingerprint,
    folder_of,
    has_only_weights,
    inherit_files,
    newest_alive,
    only_once,
    reward_model_of,
    upload_is_gone,
)
from paddock.submissions.storing import STORING_STAGES
from paddock.work.reconciler import Reconciler

# The fields that settle the weights.
_WEIGHTS = (
    *("model_repo", "revision", "upload"),
    *("base", "merge", "ignore_adapter", "quantization", "backend"),
)
_SYNONYMS = {"hf_token": "hf_auth_token", "platform": "backend"}


class Submissions:
    def __init__(
        self, db: Database, reconciler: Reconciler, settings: Settings, *, on_cluster: bool
    ) -> None:
        self._db = db
        self._commit = reconciler.commit
        self._settings = settings
        self.on_cluster = on_cluster

    async def submit(
        self, submission: Submission, caller: Caller = OPERATOR, once: str | None = None
    ) -> str:
        _check(submission, caller)
        add = partial(self._add, submission=submission, caller=caller)
        return await self._commit(only_once(add, caller, once, "submit"))

    async def find_same(self, submission: Submission) -> SubmissionRow | None:
        """The operator's newest that asked for just this, unless it failed or was torn down."""
        return await self._db.read(
            newest_alive, fingerprint(self._settings, submission, None, OPERATOR)
        )

    async def as_submitted(self, id: str, caller: Caller) -> Submission:
        """What a resubmission starts from. A record shows what was made of it."""
        return (await self._db.read(_resubmittable, id, caller)).submission

    async def shared(self, model: str, purpose: str) -> str:
        """The id of an unlisted submission that the platform runs for itself, made if need be."""
        wanted = Submission(model_repo=model, arena=None)
        return await self._commit(lambda session: self._shared(session, wanted, purpose, OPERATOR))

    async def resubmit(
        self,
        id: str,
        changes: Mapping[str, Any],
        caller: Caller = OPERATOR,
        once: str | None = None,
    ) -> str:
        """A new submission like an old one. It keeps the same weights unless `changes` says not."""
        changes = {_SYNONYMS.get(name, name): value for name, value in changes.items()}
        changes = with_addresses_read(changes)

        def add(session: Session) -> SubmissionRow:
            old = _resubmittable(session, id, caller)
            is_other = changes.get("model_repo", old.spec["model_repo"]) != old.spec["model_repo"]
            spec = old.spec | ({"upload": None} if is_other else {})
            if "reward_model" in changes:
                spec["reward_label"] = None
            if spec["remote"] and "remote" not in changes:
                key = rows.secret(session, id, rows.REMOTE_KEY)
                spec["remote"] = spec["remote"] | {"api_key": key}
            submission = Submission.parse(_merged(spec, changes))
            _check(submission, caller)
            new, before = (each.model_dump(mode="json") for each in (submission, old.submission))
            is_same = all(new[name] == before[name] for name in _WEIGHTS)
            return self._add(session, submission, caller, earlier=old, is_same=is_same)

        return await self._commit(only_once(add, caller, once, id))

    async def submit_blend(
        self, blend: Blend, caller: Caller = OPERATOR, once: str | None = None
    ) -> str:
        caller.require("developer", "submit a blend")

        def add(session: Session) -> SubmissionRow:
            check_submission_quota(session, caller)
            for member in (rows.find(session, id) for id in blend.submissions):
                if member.members or not member.listed or member.status != "deployed":
                    raise ConflictError(
                        f"{member.id} is not a deployed model, as each member of a blend must be.",
                        param="submissions",
                    )
                if member.kind != "chat":
                    raise ConflictError(
                        f"{member.id} is not a chat model, as each member of a blend must be.",
                        param="submissions",
                    )
            row = _new_row(blend, caller, members=list(blend.submissions), proven=True)
            rows.insert(session, row, f"blend-{blend.model_name}" if blend.model_name else "blend")
            rows.set_status(session, row, "deployed", "Its members are deployed.")
            return row

        return await self._commit(only_once(add, caller, once, "blend"))

    def retry(self, session: Session, row: SubmissionRow, caller: Caller) -> None:
        """Put a failed submission through its pipeline again, under the same id."""
        submission = row.submission
        keeps_weights = has_only_weights(row)
        if submission.upload and not (keeps_weights or row.upload_key):
            raise upload_is_gone(row)
        row.status = "torndown"  # so that the quotas do not count it twice
        self._check_quotas(session, submission, caller, row.purpose)
        row.reward_id = self._reward_for(session, submission, caller)
        if not keeps_weights:
            row.prepared = None
        session.execute(delete(StageRow).filter_by(submission_id=row.id))
        _plan_stages(session, row)
        rows.set_status(session, row, "pending", f"Tried again by {caller.user}.")

    def _add(
        self,
        session: Session,
        submission: Submission,
        caller: Caller,
        purpose: str | None = None,
        *,
        earlier: SubmissionRow | None = None,
        is_same: bool = False,
    ) -> SubmissionRow:
        """`earlier` is the one that is resubmitted. `is_same` says that its weights would do."""
        folder, settings = folder_of(submission), self._settings
        row = _new_row(
            submission,
            caller,
            purpose=purpose,
            folder=str(folder) if folder else None,
            fingerprint=fingerprint(self._settings, submission, purpose, caller),
        )
        if submission.base and not is_same:
            _check_base(rows.find(session, submission.base), caller)
        if earlier is not None:
            row.made_from = earlier.id
            inherit_files(row, earlier, is_same=is_same)
        self._check_quotas(session, submission, caller, purpose)
        if submission.upload and not (row.prepared or row.upload_key):
            row.upload_key = _claim(session, submission.upload, caller)
        row.reward_id = None if purpose else self._reward_for(session, submission, caller)
        if row.reward_id and submission.reward_model == DEFAULT_REWARD_MODEL:
            row.spec = row.spec | {"reward_label": submission.reward_label or settings.reward_label}
        name, is_folder = submission.model_repo, bool(folder or submission.upload)
        if is_folder:
            name = submission.model_name or folder_name(folder or Path(name))
        rows.insert(session, row, f"{purpose}-{name}" if purpose else name, keep_end=is_folder)
        _plan_stages(session, row)
        secrets = {
            rows.HUB_TOKEN: None if row.prepared or submission.remote else submission.hf_auth_token,
            rows.REMOTE_KEY: submission.remote.api_key if submission.remote else None,
        }
        for kind, secret in secrets.items():
            if secret:
                session.add(
                    SecretRow(submission_id=row.id, name=kind, value=secret.get_secret_value())
                )
        waits = f" It waits for its reward model, {row.reward_id}." if row.reward_id else ""
        rows.set_status(session, row, "pending", f"Submitted by {caller.user}.{waits}")
        return row

    def _check_quotas(
        self, session: Session, submission: Submission, caller: Caller, purpose: str | None
    ) -> None:
        check_submission_quota(session, caller)
        if purpose is None and self.on_cluster:
            check_cluster_quota(session, caller, submission, self._settings.threads)

    def _reward_for(self, session: Session, submission: Submission, caller: Caller) -> str | None:
        model, token = reward_model_of(self._settings, submission), submission.hf_auth_token
        if model is None or submission.generation_params.best_of == 1:
            return None
        if submission.reward_model == DEFAULT_REWARD_MODEL:
            caller, token = OPERATOR, None
        wanted = Submission(model_repo=model, hf_auth_token=token, arena=None)
        return self._shared(session, wanted, REWARD, caller)

    def _shared(self, session: Session, wanted: Submission, purpose: str, caller: Caller) -> str:
        row = newest_alive(session, fingerprint(self._settings, wanted, purpose, caller))
        row = row or self._add(session, wanted, caller, purpose)
        rows.reactivate(session, row, "It is needed again.")
        return row.id


def _resubmittable(session: Session, id: str, caller: Caller) -> SubmissionRow:
    row = rows.find(session, id)
    caller.require_owner(row.owner, id)
    if row.members or not row.listed:
        raise ConflictError(f"{id} is a blend or a shared model. Submit a new one.")
    return row


def _check(submission: Submission, caller: Caller) -> None:
    caller.require("developer", "submit a model")
    submission.require_messages_shown()
    reward_model, _ = split_address(submission.reward_model)
    if submission.remote is not None:
        caller.require("admin", "name a URL")
    elif not submission.upload:
        _check_name(submission.model_repo, "model_repo", caller)
    if reward_model != DEFAULT_REWARD_MODEL:
        _check_name(reward_model, "reward_model", caller)


def _check_name(name: str, field: str, caller: Caller) -> None:
    advice = "Give a Hub id such as owner/name, or the address of the model's page there."
    if "://" in name:
        raise InvalidRequestError(
            f"{field}: That is not the address of a model on the Hub. {advice}", param=field
        )
    if not (is_hub_id(name) or caller.is_admin):
        raise ForbiddenError(
            f"{field}: That is not a Hub id, and a path on the server takes the admin role. "
            + advice,
            param=field,
        )


def _check_base(base: SubmissionRow, caller: Caller) -> None:
    if base.folder:
        caller.require("admin", "use a folder on the server as a base")
    if base.prepared is None or base.spec["upload"] or not base.listed:
        raise ConflictError(
            f"{base.id} cannot be a base. An adapter needs its base's original weights, "
            "so name a prepared submission that came from the Hub or from a folder on the server.",
            param="base",
        )


def _plan_stages(session: Session, row: SubmissionRow) -> None:
    skipped = STORING_STAGES if row.prepared or row.spec["remote"] else ()
    for position, stage in enumerate(STAGES):
        status = "skipped" if stage in skipped else "waiting"
        session.add(StageRow(submission_id=row.id, name=stage, position=position, status=status))


def _claim(session: Session, key: str, caller: Caller) -> str:
    stored = session.get(StoredRow, key)
    if stored is None or stored.uploader != caller.user or not stored.keep_until:
        raise ConflictError(
            "That upload has been used, has expired or is not yours. Submit the folder again.",
            param="upload",
        )
    stored.keep_until = 0.0  # the submission keeps it now
    return key


def _new_row(given: Submission | Blend, caller: Caller, **columns: Any) -> SubmissionRow:
    spec = given.model_dump(mode="json")
    return SubmissionRow(
        spec=spec, arena=given.arena, owner=caller.user, internal=caller.is_admin, **columns
    )


def _merged(spec: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """An object in `changes` changes only the keys that it has."""
    nested = (name for name in changes if isinstance(spec.get(name), dict) and name != "remote")
    inner = {name: spec[name] | changes[name] for name in nested if isinstance(changes[name], dict)}
    return {**spec, **changes, **inner}
