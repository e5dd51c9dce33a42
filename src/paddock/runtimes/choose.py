"""The one place where a runtime is chosen."""

from paddock.artifacts.home import Home
from paddock.artifacts.store import open_store
from paddock.installation import require_runtime
from paddock.runtimes.local.runtime import LocalRuntime
from paddock.runtimes.protocol import Runtime
from paddock.settings import Settings
from paddock.spec.cluster import RuntimeOptions


def runtime_for(settings: Settings) -> Runtime:
    home = Home(settings.home)
    store = open_store(settings.artifact_url or home.artifacts, home.cache)
    shared = settings.model_dump(include=set(RuntimeOptions.model_fields))
    return choose_runtime(RuntimeOptions(store=store.url, **shared))


def choose_runtime(options: RuntimeOptions) -> Runtime:
    """Nothing is contacted until `start`."""
    require_runtime(options.runtime)
    if options.runtime == "ray":
        from paddock.runtimes.ray.runtime import RayRuntime

        return RayRuntime(options)
    if options.runtime == "kserve":
        from paddock.runtimes.kserve.runtime import KServeRuntime

        return KServeRuntime(options)
    return LocalRuntime(options.home, hang_seconds=options.hang_seconds)
