"""The real HTTP front over a scripted model, for what a real model cannot be made to do."""

import asyncio
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2

from paddock.api.options import ApiOptions
from paddock.api.server import create_server
from paddock.fleet.deployment import Deployment
from paddock.fleet.fleet import Fleet
from paddock.spec.decisions import DecideResult, Decision
from paddock.spec.deployment import BackendStatus, Capabilities, Load, ModelInfo
from paddock.spec.events import Delta, Finished, Started

KEY = "test-key"
CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
QUESTION = {"id": "q", "question": "Is it?", "options": [{"id": "yes"}, {"id": "no"}]}
DECIDE = QUESTION | {"state": "It is."}
HANG = object()

STARTED = Started(prompt_tokens=5)
FINISHED = Finished(prompt_tokens=5, cached_tokens=2, completion_tokens=3, first_token_seconds=0.2)


def saying(*texts):
    """A script whose one candidate says the texts and stops."""
    deltas = [Delta(candidate=0, text=text) for text in texts]
    return [STARTED, *deltas, Delta(candidate=0, finish_reason="stop"), FINISHED]


class ScriptedService:
    """Plays `script`: it yields events, raises exceptions, and waits for ever at `HANG`."""

    available = True
    restarts = 0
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


@dataclass
class Front:
    url: str
    http: httpx2.Client  # sends the key
    service: ScriptedService
    deployment: Deployment

    def wait_until_idle(self):
        wait_until(lambda: self.service.working == self.deployment.in_flight == 0)


@contextmanager
def scripted_front(*, api_key=KEY, max_queue=4, starting=False, **options):
    service, fleet = ScriptedService(), Fleet()
    deployment = Deployment(
        "org-model_v1", "org/model", service, max_queue=max_queue, aliases=("default",)
    )
    if not starting:
        fleet.add(deployment)
        fleet.finish_starting()
    server = create_server(fleet, ApiOptions(api_key=api_key, **options))
    server.config.timeout_graceful_shutdown = 5  # a failed test may leave a request hanging
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        with http_client(url, api_key) as http:
            yield Front(url, http, service, deployment)
    finally:
        wait_until(lambda: server.started)
        server.should_exit = True
        thread.join()


def http_client(url, api_key):
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    # Loading the system's certificates is slow, and these servers speak plain HTTP.
    return httpx2.Client(base_url=url, headers=headers, timeout=600, trust_env=False, verify=False)


def wait_until(condition, patience=60):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)
