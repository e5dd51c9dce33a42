"""Turns a submission's row into a deployment, under today's settings."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import SecretStr
from sqlalchemy.orm import Session

from paddock.artifacts.store import open_store
from paddock.db.submissions import REMOTE_KEY, find, secret
from paddock.errors import UnavailableError
from paddock.fleet.deployment import Deployment, Listing, StoredAdapter
from paddock.fleet.fleet import Fleet
from paddock.fleet.memory import MIB
from paddock.quantize.orders import PreparedModel
from paddock.runtimes.loading import CACHE_FOLDER
from paddock.runtimes.protocol import Runtime
from paddock.settings import Settings
from paddock.spec.deployment import BackendStatus, ReplicaSpec
from paddock.spec.quantization import base_key
from paddock.spec.service import ServiceSpec

PROCESS_BYTES = 150 * MIB
TORCH_PROCESS_BYTES = 512 * MIB
KV_SHARE = 0.25  # of --memory-mb: the most for one model's cache, unless --kv-cache-mb says


@dataclass(frozen=True)
class Template:
    """What the template stage makes: a submission's description for the fleet and the runtime."""

    listing: Listing
    spec: ServiceSpec
    reward_id: str | None
    last_status: BackendStatus | None
    adapter_key: str | None  # `spec` is then its base's


class Deployer:
    def __init__(self, settings: Settings, store_url: str, runtime: Runtime, fleet: Fleet) -> None:
        self.runtime = runtime
        self._settings = settings
        self._store_url = store_url
        self._fleet = fleet
        self.draft_key: str | None = None  # set before the first template is made

    def template(self, session: Session, id: str) -> Template:
        row, settings = find(session, id), self._settings
        submission, prepared = row.submission, row.prepared
        least_bytes = _least_bytes(prepared)
        engine = settings.engine.model_dump()
        engine["max_context"] = settings.max_context or submission.max_context
        engine["gpus"] = max(int(submission.resources.gpus or 0), 1)
        if settings.memory_mb and not settings.kv_cache_mb:
            share = least_bytes // MIB + int(settings.memory_mb * KV_SHARE)
            engine["memory_mb"] = min(share, settings.memory_mb)
        if (remote := submission.remote) and (key := secret(session, id, REMOTE_KEY)):
            remote = remote.model_copy(update={"api_key": SecretStr(key)})
        base = base_key(prepared.artifact) if prepared else None
        artifact = Path(base or prepared.artifact) if prepared else None
        replica: dict[str, object] = {"name": id, "artifact": artifact, "remote": remote}
        replica["is_reward_model"] = row.purpose == "reward"
        if prepared and prepared.backend == "native" and row.listed:
            replica["draft"] = self.draft_key
        # transformers and vllm read the same artifacts, so a ready-made one leaves the choice open.
        if prepared and prepared.backend != "native":
            replica["backend"] = submission.backend or "auto"
        listing = Listing(
            name=id,
            submission=submission,
            kind=row.kind,
            created=row.created,
            owner=row.owner,
            internal=row.internal,
            listed=row.listed,
        )
        spec = ServiceSpec(
            replica=ReplicaSpec.model_validate(replica | {"engine": engine}),
            store=self._store_url if prepared else None,
            resources=submission.resources,
            autoscaling=submission.autoscaling,
            least_bytes=least_bytes,
        )
        adapter_key = prepared.artifact if prepared and base else None
        return Template(listing, spec, row.reward_id, row.replica_status, adapter_key)

    def deployment_of(self, template: Template) -> Deployment:
        """Nothing is loaded until it is used."""
        reward = self._fleet.get(template.reward_id) if template.reward_id else None
        if template.reward_id and reward is None:
            raise UnavailableError(f"The reward model {template.reward_id} is not deployed.")
        model = self._fleet.model_for(template.spec, self.runtime, template.spec.least_bytes)
        if model.info is None and template.last_status:
            model.info = template.last_status.info
        traffic, queue = self._fleet.traffic, self._settings.max_queue
        fetch = self._fetch if self.runtime.on_this_machine else None
        adapter = StoredAdapter(template.adapter_key, fetch) if template.adapter_key else None
        return Deployment(
            template.listing, model, traffic, max_queue=queue, reward=reward, adapter=adapter
        )

    def _fetch(self, key: str) -> Path:
        return open_store(self._store_url, self.runtime.node_folder / CACHE_FOLDER).fetch(key)


def _least_bytes(prepared: PreparedModel | None) -> int:
    if prepared is None:
        return PROCESS_BYTES
    if prepared.backend != "transformers":
        return PROCESS_BYTES + (prepared.base_bytes or prepared.artifact_bytes)
    # On a CPU it unpacks the weights, and computes in float32 unless they are bf16.
    return TORCH_PROCESS_BYTES + prepared.parameters * (2 if prepared.quantization == "bf16" else 4)
