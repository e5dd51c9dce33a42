"""The few calls that Paddock makes to Kubernetes, on plain data."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
from lightkube import ApiError, AsyncClient, KubeConfig
from lightkube.generic_resource import create_namespaced_resource
from lightkube.resources.core_v1 import Event, Node, Pod, Secret

from paddock.errors import ConfigurationError, ConflictError, UnavailableError
from paddock.runtimes.kserve.manifest import API_VERSION
from paddock.runtimes.manifests import Manifest

_GROUP, _VERSION = API_VERSION.split("/")
_SERVICE = create_namespaced_resource(_GROUP, _VERSION, "InferenceService", "inferenceservices")
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (_SERVICE, Secret, Pod, Event, Node)}


class Kubernetes:
    def __init__(self, kubeconfig: Path | None, namespace: str | None) -> None:
        try:
            config = KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_env()
            self._client = AsyncClient(config, namespace=namespace, field_manager="paddock")
        except Exception as error:  # a malformed file raises many kinds, some of which quote it
            raise ConfigurationError(
                f"Cannot use the kubeconfig {kubeconfig or 'of this account'} "
                f"({type(error).__name__}). Give --kubeconfig a file that kubectl accepts."
            ) from None
        self.namespace = self._client.namespace

    async def create(self, manifest: Manifest) -> Manifest:
        """A name that is taken is a `ConflictError`."""
        with _reporting(f"create the {manifest['kind']}"):
            created = await self._client.create(_KINDS[manifest["kind"]].from_dict(manifest))
        return _plain(created)

    async def find(
        self, kind: str, labels: Mapping[str, str] | None = None, **fields: str
    ) -> list[Manifest]:
        """`name` selects by the object's name, and `about` by the uid of an event's object."""
        paths = {"name": "metadata.name", "about": "involvedObject.uid"}
        selector: Any = {paths[field]: value for field, value in fields.items()}
        with _reporting(f"list {kind}s"):
            found = self._client.list(_KINDS[kind], labels=dict(labels or {}), fields=selector)
            return [_plain(each) async for each in found]

    async def delete(self, kind: str, name: str) -> None:
        with _reporting(f"delete the {kind}"):
            try:
                await self._client.delete(_KINDS[kind], name)
            except ApiError as error:
                if error.status.code != 404:
                    raise

    async def close(self) -> None:
        await self._client.close()


def _plain(resource: Any) -> Manifest:
    return dict(resource) if isinstance(resource, dict) else resource.to_dict()


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPStatusError as error:
        code = error.response.status_code
        said = str(error.status.message if isinstance(error, ApiError) else f"HTTP {code}")
        message = f"Kubernetes would not {action}: {said[:1000].rstrip('.')}."
        if code == 409:
            raise ConflictError(message) from error
        if code == 429 or code >= 500:
            raise UnavailableError(message) from error
        hints = {
            401: " Check the kubeconfig's credentials.",
            403: " deploy/rbac.yaml has the rights that Paddock needs.",
            404: " Check that KServe is installed, and that the namespace exists.",
        }
        raise ConfigurationError(message + hints.get(code, "")) from error
    except httpx2.TransportError as error:
        raise UnavailableError(f"Kubernetes did not answer: {error!r}.") from error
