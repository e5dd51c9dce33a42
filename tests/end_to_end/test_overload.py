"""Four times as many callers as the queue has places, for five minutes."""

import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import psutil
import pytest

from tests.support.checkpoints import SMOL
from tests.support.scripted_front import KEY, QUESTION, http_client, wait_until
from tests.support.server import running_server

pytestmark = [pytest.mark.slow, pytest.mark.verify]

SECONDS = 300
MAX_QUEUE = 32
CALLERS = 4 * MAX_QUEUE
ALLOWED_GROWTH_BYTES = 16 * 2**20


def make_request(number):
    """Every text is new, so that the prefix cache fills and must evict."""
    text = f"Note {number}. " + "The parcel left the depot on time. " * (4 + number % 13)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 16}
    return [
        ("/v1/chat/completions", chat | {"n": 2}),
        ("/v1/chat/completions", chat | {"stream": True}),
        ("/v1/completions", {"prompt": text, "logprobs": 2}),
        (
            "/decide/shared",
            {"state": text, "decisions": [QUESTION, QUESTION | {"question": "So?"}]},
        ),
    ][number % 4]


def keep_calling(url, numbers, deadline):
    statuses = Counter()
    with http_client(url, KEY) as http:
        while time.monotonic() < deadline:
            path, body = make_request(next(numbers))
            response = http.post(path, json=body)
            statuses[response.status_code] += 1
            if response.status_code == 429:
                time.sleep(int(response.headers["retry-after"]))
            elif body.get("stream"):
                assert response.text.endswith("data: [DONE]\n\n")
    return statuses


def resident_bytes(pid):
    front = psutil.Process(pid)
    return sum(each.memory_info().rss for each in (front, *front.children(recursive=True)))


def test_only_200_and_429_and_flat_memory(home):
    # A small KV pool is full within the first third, after which any growth is a leak.
    flags = ("--max-queue", MAX_QUEUE, "--max-context", 2048, "--kv-cache-mb", 128)
    with (
        running_server(SMOL, *flags, home=home, api_key=KEY) as server,
        http_client(server.url, KEY) as http,
        ThreadPoolExecutor(CALLERS) as pool,
    ):
        numbers, deadline, memory = itertools.count(), time.monotonic() + SECONDS, []
        callers = [pool.submit(keep_calling, server.url, numbers, deadline) for _ in range(CALLERS)]
        while time.monotonic() < deadline:
            assert http.get("/health", timeout=5).json()["ready"]
            memory.append(resident_bytes(server.process.pid))
            time.sleep(1)
        statuses = sum((caller.result() for caller in callers), Counter())
        wait_until(lambda: http.get("/health").json()["model"]["kv_pages_in_use"] == 0)
        model = http.get("/health").json()["model"]
    third = len(memory) // 3
    middle, end = median(memory[third : 2 * third]), median(memory[-third:])
    print(f"{dict(statuses)}; resident {middle / 2**20:.0f} MiB, then {end / 2**20:.0f} MiB")
    assert statuses.keys() == {200, 429}
    assert model["restarts"] == model["requests_in_flight"] == 0
    assert end - middle < ALLOWED_GROWTH_BYTES
