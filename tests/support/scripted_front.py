"""The real HTTP front over a scripted model, for what a real model cannot be made to do."""

import asyncio
import functools
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2

from paddock.artifacts.home import Home
from paddock.artifacts.store import open_store
from paddock.db.database import Database, upgrade
from paddock.db.engines import parse_url, sqlite_file
from paddock.http.server import HttpLimits, Server
from paddock.quantize.orders import PreparedModel
from paddock.runtimes.local.runtime import LocalRuntime
from paddock.server.app import create_app
from paddock.server.platform import Platform, open_platform
from paddock.settings import Settings
from paddock.spec.aliases import Promotion
from paddock.spec.decisions import Decision
from paddock.spec.deployment import BackendStatus, Capabilities, Load, ModelInfo
from paddock.spec.events import DecideResult, Delta, Finished, Started
from paddock.spec.progress import StageBegun
from paddock.spec.submission import Submission, slugify
from tests.support.scripted_backend import ByKind, ScriptedReplicas

KEY = "test-key"
CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
QUESTION = {"id": "q", "question": "Is it?", "options": [{"id": "yes"}, {"id": "no"}]}
DECIDE = QUESTION | {"state": "It is."}
HANG = object()

STARTED = Started(prompt_tokens=5)
FINISHED = Finished(prompt_tokens=5, cached_tokens=2, completion_tokens=3, first_token_seconds=0.2)
THINKING = (
    STARTED,
    Delta(candidate=0, reasoning="Let me"),
    Delta(candidate=0, reasoning=" see.", text="Paris", finish_reason="stop"),
    FINISHED.model_copy(update={"reasoning_tokens": 2}),
)
CALLING = (
    STARTED,
    Delta(candidate=0, reasoning="Hmm.", text="One "),
    Delta(candidate=0, text="moment.", tool_calls=[{"index": 0, "id": "a", "name": "weather"}]),
    Delta(candidate=0, tool_calls=[{"index": 0, "arguments": '{"city": '}]),
    Delta(candidate=0, tool_calls=[{"index": 0, "arguments": '"Oslo"}'}]),
    Delta(candidate=0, tool_calls=[{"index": 1, "id": "b", "name": "weather", "arguments": "{}"}]),
    Delta(candidate=0, finish_reason="tool_calls"),
    FINISHED,
)


def saying(*texts):
    """A script whose one candidate says the texts and stops."""
    deltas = [Delta(candidate=0, text=text) for text in texts]
    return [STARTED, *deltas, Delta(candidate=0, finish_reason="stop"), FINISHED]


class ScriptedService(ByKind):
    """Plays `script`: it yields events, raises exceptions, and waits for ever at `HANG`."""

    latest_status = BackendStatus(
        info=ModelInfo(
            architecture="llama",
            parameters=1000,
            quantization="q8",
            device="cpu",
            max_context=512,
            kv_capacity_tokens=1024,
            vocabulary_size=100,
            capabilities=Capabilities(
                logprobs=True, raw_completion=True, constrained_output=True, deterministic=True
            ),
        ),
        load=Load(kv_pages_total=16, kv_pages_in_use=3, reserved_bytes=2**29),
    )

    def __init__(self):
        self.script = saying("Hi", " there")
        self.requests = []
        self.working = 0

    def hang_up(self):
        pass

    async def generate(self, request):
        self.requests.append(request)
        self.working += 1
        try:
            for step in self.script:
                await asyncio.sleep(3600 if step is HANG else 0)
                if isinstance(step, Exception):
                    raise step
                yield step
        finally:
            await asyncio.sleep(0)  # clean-up must be allowed to wait
            self.working -= 1

    async def decide(self, request):
        """Each option is twice as likely as the one before."""
        async for _ in self.generate(request):
            pass
        return DecideResult(decisions=tuple(map(_decision, request.questions)), computed_tokens=4)


def _decision(question):
    ids = tuple(option.id for option in question.options)
    return Decision(
        id=question.id,
        top=ids[-1],
        probabilities=tuple(2**index / (2 ** len(ids) - 1) for index in range(len(ids))),
        option_ids=ids,
        label_mass=0.9,
        prompt_sha256="0" * 64,
        input_tokens=len(question.question),
    )


class ScriptedRuntime:
    """Every model is `service`, and preparing one takes no time. `failures` go to the next jobs."""

    on_this_machine = True
    quantizer_bytes = 0

    def __init__(self, home):
        self.node_folder = home
        self.service = ScriptedService()
        self.services = {}  # by the name that it is loaded under, for a model of another kind
        self.loaded = []
        self.kinds = {}  # of the repos that are no chat models
        self.orders = []
        self.failures = []

    def describe(self, spec):
        return spec.model_dump_json()

    async def deploy(self, spec, waiting):
        self.loaded.append(spec.name)
        return _Running(self, spec)

    async def run_job(self, job, order, progress, waiting, resources):
        self.orders.append(order)
        key = slugify(order.model)
        progress(StageBegun(stage="quantize", key=key, memory_bytes=self.quantizer_bytes))
        if self.failures and (failure := self.failures.pop(0)):
            await asyncio.sleep(3600 if failure is HANG else 0)
            raise failure
        progress(StageBegun(stage="upload", key=key))
        with Home(self.node_folder).scratch() as folder:
            (folder / "weights.bin").write_text("weights")
            open_store(order.store, self.node_folder).put(key, folder)
        facts = {"source": order.model, "revision": "ab12" * 10, "architecture": "llama"}
        facts |= {"parameters": 1000, "backend": "native", "quantization": "q8", "fidelity": None}
        facts["kind"] = self.kinds.get(order.model, "chat")
        return PreparedModel(artifact=key, artifact_bytes=7, reason="it is", reused=False, **facts)

    async def has_room(self, resources):
        return True

    async def report(self):
        return await LocalRuntime().report()

    async def prune(self, keep):
        self.kept = set(keep)

    async def _nothing(self):
        pass

    start = close = _nothing


class _Running(ScriptedReplicas):
    def __init__(self, runtime, spec):
        super().__init__(spec, _Client(runtime, spec.name))
        self._runtime = runtime

    async def close(self):
        await super().close()
        self._runtime.loaded.remove(self.spec.name)


class _Client:
    """A test may swap the service at any time."""

    def __init__(self, runtime, name):
        self._runtime, self._name = runtime, name

    def __getattr__(self, attribute):
        return getattr(self._runtime.services.get(self._name, self._runtime.service), attribute)


@dataclass
class Front:
    url: str
    http: httpx2.Client  # sends the key
    platform: Platform
    loop: asyncio.AbstractEventLoop

    @property
    def service(self):
        return self.platform.runtime.service

    @property
    def deployment(self):
        return self.platform.fleet.get("org-model_v1")

    def call(self, coroutine):
        """Run it in the server's thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def wait_until_idle(self):
        wait_until(lambda: self.service.working == self.deployment.in_flight == 0)


@functools.cache
def _migrated_database():
    with TemporaryDirectory() as home:
        url = parse_url(None, Path(home))
        with closing(Database(url)) as db, db.writing() as session:
            upgrade(session)
        return sqlite_file(url).read_bytes()


def skip_migrations(home):
    """Gives a new home an empty database with every table, which is slow to make each time.

    All such databases have one name and one secret. For others, give a `database_url`.
    """
    file = sqlite_file(parse_url(None, home))
    file.touch(mode=0o600, exist_ok=False)
    file.write_bytes(_migrated_database())


@asynccontextmanager
async def scripted_platform(home, **settings):
    settings = Settings(home=home, **{"stress_requests": 0, "sanity_check": False, **settings})
    async with open_platform(settings, ScriptedRuntime(home)) as platform:
        yield platform


@contextmanager
def scripted_front(*, api_key=KEY, max_queue=4, starting=False, settings=None, **options):
    """Unless it is `starting`, it serves org/model as the default."""
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    started = Future()

    async def serve(home):
        if not (settings or {}).get("database_url"):
            skip_migrations(home)
        async with scripted_platform(home, max_queue=max_queue, **(settings or {})) as platform:
            if not starting:
                id = await platform.submissions.submit(Submission(model_repo="org/model"))
                await platform.lifecycle.deployment(id)
                await platform.aliases.promote(id, Promotion(alias="default"))
                platform.fleet.finish_starting()
                platform.runtime.service.requests.clear()
            limits = HttpLimits(**options)
            server = Server(create_app(platform, api_key, limits), limits)
            server.config.timeout_graceful_shutdown = 5  # a failed test may leave a request hanging
            started.set_result((server, platform, asyncio.get_running_loop()))
            await server.serve([listener])

    with listener, TemporaryDirectory() as home, ThreadPoolExecutor() as thread:
        serving = thread.submit(asyncio.run, serve(Path(home)))
        server, platform, loop = next(as_completed([started, serving])).result()
        try:
            with http_client(url, api_key) as http:
                yield Front(url, http, platform, loop)
        finally:
            wait_until(lambda: server.started)
            loop.call_soon_threadsafe(server.stop)
            serving.result()


def http_client(url, api_key):
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    # Loading the system's certificates is slow, and these servers speak plain HTTP.
    return httpx2.Client(base_url=url, headers=headers, timeout=600, trust_env=False, verify=False)


def wait_until(condition, patience=60):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)
