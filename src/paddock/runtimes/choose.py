"""The one place where a runtime is chosen."""

from importlib.util import find_spec

from paddock.errors import ConfigurationError
from paddock.runtimes.local import LocalRuntime
from paddock.runtimes.protocol import Runtime
from paddock.spec.runtime import RuntimeOptions


def choose_runtime(options: RuntimeOptions) -> Runtime:
    """Nothing is contacted until `start`."""
    if options.runtime == "ray":
        _require("ray", extra="ray")
        from paddock.runtimes.ray.runtime import RayRuntime

        return RayRuntime(options)
    if options.runtime == "kserve":
        _require("lightkube", extra="kubernetes")
        from paddock.runtimes.kserve.runtime import KServeRuntime

        return KServeRuntime(options)
    return LocalRuntime(options.home, hang_seconds=options.hang_seconds)


def _require(module: str, *, extra: str) -> None:
    if find_spec(module) is None:
        raise ConfigurationError(
            f"This runtime needs Paddock's {extra} extra: "
            f'`pip install ".[{extra}]"` in its source folder.'
        )
