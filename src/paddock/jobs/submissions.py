"""Takes submissions in. The reconciler does the rest."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from paddock.db import submissions as rows
from paddock.db.tables import SecretRow, StageRow, StoredRow, SubmissionRow
from paddock.errors import ConflictError
from paddock.fleet.names import is_hub_id
from paddock.jobs.fingerprint import fingerprint, folder_of, reward_model_of
from paddock.jobs.pipeline import REWARD, STAGES
from paddock.jobs.quotas import check_cluster_quota, check_submission_quota
from paddock.jobs.reconciler import Reconciler
from paddock.jobs.site import Site
from paddock.jobs.storing import STORING_STAGES
from paddock.spec.people import OPERATOR, Caller
from paddock.spec.submission import DEFAULT_REWARD_MODEL, Blend, Submission
from paddock.spec.training_runs import folder_name

_WEIGHTS = {"model_repo", "revision", "upload", "quantization", "backend"}  # what settles them
_SYNONYMS = {"hf_token": "hf_auth_token", "platform": "backend"}


class Submissions:
    def __init__(self, site: Site, reconciler: Reconciler) -> None:
        self._site = site
        self._reconciler = reconciler

    async def submit(self, submission: Submission, caller: Caller = OPERATOR) -> str:
        _check_reach(submission, caller)
        id = await self._site.db.write(lambda session: self._add(session, submission, caller).id)
        await self._reconciler.apply()
        return id

    async def find_same(self, submission: Submission) -> SubmissionRow | None:
        """The operator's newest that asked for just this, unless it failed or was torn down."""
        wanted = fingerprint(self._site.settings, submission, None, OPERATOR)
        return await self._site.db.read(lambda session: _newest(session, wanted))

    async def shared(self, model: str, purpose: str) -> str:
        """The id of an unlisted submission that the platform runs for itself, made if need be."""
        wanted = Submission(model_repo=model, arena=None)
        id = await self._site.db.write(lambda s: self._shared(s, wanted, purpose, OPERATOR))
        await self._reconciler.apply()
        return id

    async def resubmit(self, id: str, changes: Mapping[str, Any], caller: Caller = OPERATOR) -> str:
        """A new submission like an old one. It keeps the same weights unless `changes` says not."""
        changes = {_SYNONYMS.get(name, name): value for name, value in changes.items()}

        def add(session: Session) -> str:
            old = rows.find(session, id)
            caller.require_owner(old.owner, id)
            if old.members or not old.listed:
                raise ConflictError(f"{id} is a blend or a shared model. Submit a new one.")
            spec = old.spec | ({"upload": None} if "model_repo" in changes else {})
            if spec["remote"] and "remote" not in changes:
                key = rows.secret(session, id, rows.REMOTE_KEY)
                spec["remote"] = spec["remote"] | {"api_key": key}
            submission = Submission.parse(_merged(spec, changes))
            _check_reach(submission, caller)
            new = submission.model_dump(mode="json")
            is_same = all(new[name] == old.spec[name] for name in _WEIGHTS)
            has_weights = is_same and old.prepared and old.status in rows.ALIVE
            return self._add(session, submission, caller, like=old if has_weights else None).id

        new_id = await self._site.db.write(add)
        await self._reconciler.apply()
        return new_id

    async def submit_blend(self, blend: Blend, caller: Caller = OPERATOR) -> str:
        caller.require("developer", "submit a blend")

        def add(session: Session) -> str:
            check_submission_quota(session, caller)
            for member in (rows.find(session, id) for id in blend.submissions):
                if member.members or not member.listed or member.status != "deployed":
                    raise ConflictError(
                        f"{member.id} is not a deployed model, as each member of a blend must be.",
                        param="submissions",
                    )
            row = _new_row(blend, caller, members=list(blend.submissions), proven=True)
            rows.insert(session, row, f"blend-{blend.model_name}" if blend.model_name else "blend")
            rows.set_status(session, row, "deployed", "Its members are deployed.")
            return row.id

        id = await self._site.db.write(add)
        await self._reconciler.apply()
        return id

    def _add(
        self,
        session: Session,
        submission: Submission,
        caller: Caller,
        purpose: str | None = None,
        like: SubmissionRow | None = None,
    ) -> SubmissionRow:
        check_submission_quota(session, caller)
        if purpose is None and not self._site.runtime.on_this_machine:
            check_cluster_quota(session, caller, submission, self._site.settings.threads)
        folder = folder_of(submission)
        row = _new_row(
            submission,
            caller,
            purpose=purpose,
            folder=str(folder) if folder else None,
            fingerprint=fingerprint(self._site.settings, submission, purpose, caller),
            reward_id=None if purpose else self._reward_for(session, submission, caller),
        )
        if like is not None:
            row.prepared, row.artifact_key = like.prepared, like.artifact_key
            row.fingerprint = None  # its folder may have changed since those weights were made
        elif submission.upload:
            row.upload_key = _claim(session, submission.upload, caller)
        name, is_folder = submission.model_repo, bool(folder or submission.upload)
        if is_folder:
            name = submission.model_name or folder_name(folder or Path(name))
        rows.insert(session, row, f"{purpose}-{name}" if purpose else name, keep_end=is_folder)
        skipped = STORING_STAGES if like or submission.remote else ()
        for position, stage in enumerate(STAGES):
            status = "skipped" if stage in skipped else "waiting"
            session.add(
                StageRow(submission_id=row.id, name=stage, position=position, status=status)
            )
        secrets = {
            rows.HUB_TOKEN: None if skipped else submission.hf_auth_token,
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

    def _reward_for(self, session: Session, submission: Submission, caller: Caller) -> str | None:
        model, token = reward_model_of(self._site.settings, submission), submission.hf_auth_token
        if model is None or submission.generation_params.best_of == 1:
            return None
        if submission.reward_model == DEFAULT_REWARD_MODEL:
            caller, token = OPERATOR, None
        wanted = Submission(model_repo=model, hf_auth_token=token, arena=None)
        return self._shared(session, wanted, REWARD, caller)

    def _shared(self, session: Session, wanted: Submission, purpose: str, caller: Caller) -> str:
        row = _newest(session, fingerprint(self._site.settings, wanted, purpose, caller))
        row = row or self._add(session, wanted, caller, purpose)
        rows.reactivate(session, row, "It is needed again.")
        return row.id


def _check_reach(submission: Submission, caller: Caller) -> None:
    caller.require("developer", "submit a model")
    if submission.remote is not None:
        caller.require("admin", "name a URL")
    if not (submission.upload or is_hub_id(submission.model_repo)):
        caller.require("admin", "name a path on the server, rather than a Hub id or an upload")
    if submission.reward_model != DEFAULT_REWARD_MODEL and not is_hub_id(submission.reward_model):
        caller.require("admin", "name a path on the server as the reward model")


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


def _newest(session: Session, wanted: str) -> SubmissionRow | None:
    query = select(SubmissionRow).filter_by(fingerprint=wanted)
    alive = query.where(SubmissionRow.status.in_(rows.ALIVE))
    return session.scalar(alive.order_by(SubmissionRow.number.desc()).limit(1))


def _merged(spec: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """An object in `changes` changes only the keys that it has."""
    nested = (name for name in changes if isinstance(spec.get(name), dict) and name != "remote")
    inner = {name: spec[name] | changes[name] for name in nested if isinstance(changes[name], dict)}
    return {**spec, **changes, **inner}
