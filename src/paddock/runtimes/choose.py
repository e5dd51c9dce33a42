"""The one place where a runtime is chosen."""

from paddock.errors import ConfigurationError
from paddock.runtimes.local import LocalRuntime
from paddock.runtimes.protocol import Runtime
from paddock.spec.runtime import RuntimeOptions


def choose_runtime(options: RuntimeOptions) -> Runtime:
    """Nothing is contacted until `start`."""
    if options.runtime != "local":
        raise ConfigurationError(f"This Paddock has no {options.runtime} runtime.")
    return LocalRuntime(options.home, hang_seconds=options.hang_seconds)
