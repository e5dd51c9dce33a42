"""The deployed models, found by any of their names."""

import asyncio
from collections.abc import Sequence

from paddock.errors import ModelNotFoundError, UnavailableError
from paddock.fleet.deployment import Deployment

DEFAULT_ALIAS = "default"
_MAX_QUOTED_NAME = 200


class Fleet:
    """Each model serves from `add` on. The fleet is ready from `finish_starting` until `drain`."""

    def __init__(self) -> None:
        self._deployments: list[Deployment] = []
        self._starting = True
        self._draining = False

    @property
    def ready(self) -> bool:
        if self._starting or self._draining:
            return False
        return all(deployment.available for deployment in self._deployments)

    def deployments(self) -> Sequence[Deployment]:
        """Oldest first."""
        return tuple(self._deployments)

    def add(self, deployment: Deployment) -> None:
        self._deployments.append(deployment)

    def finish_starting(self) -> None:
        self._starting = False

    def resolve(self, name: str | None) -> Deployment:
        """Find a model by submission id, alias or repo. None means the default."""
        if self._draining:
            raise UnavailableError("The server is stopping and takes no new requests.")
        name = DEFAULT_ALIAS if name is None else name
        if (found := self._find(name)) is not None:
            return found
        if self._starting:
            raise UnavailableError("The server is still preparing its models. Wait for /ready.")
        served = ", ".join(deployment.model_repo for deployment in self._deployments) or "none"
        raise ModelNotFoundError(
            f"No model is named {name[:_MAX_QUOTED_NAME]!r}. Deployed models: {served}.",
            param="model",
        )

    async def drain(self) -> None:
        """Refuse new requests, and wait for those in flight."""
        self._draining = True
        await asyncio.gather(*(deployment.drain() for deployment in self._deployments))

    def _find(self, name: str) -> Deployment | None:
        newest_first = self._deployments[::-1]
        matches = [each for each in newest_first if name == each.name or name in each.aliases]
        matches += [each for each in newest_first if name == each.model_repo]
        if name == DEFAULT_ALIAS and len(newest_first) == 1:
            matches += newest_first
        return matches[0] if matches else None
