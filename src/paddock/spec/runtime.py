"""Which runtime a server uses, and how it reaches it."""

from pathlib import Path

from paddock.spec.base import Record
from paddock.spec.cluster import RuntimeName


class RuntimeOptions(Record):
    runtime: RuntimeName = "local"
    home: Path
    store: str  # the artifact store's URL
    hang_seconds: float = 60.0
    ray_address: str | None = None  # None: start a Ray of our own
    kubeconfig: Path | None = None  # None: KUBECONFIG, ~/.kube/config, or the pod's own account
    namespace: str | None = None
    image: str | None = None
