import asyncio
import json
import tempfile
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest

from paddock.backends.protocol import result_of
from paddock.errors import (
    BodyTooLargeError,
    ContextLengthError,
    InvalidRequestError,
    OutOfMemoryError,
    PaddockError,
    UnauthorizedError,
    UnavailableError,
)
from paddock.replica import wire
from paddock.replica.client import ReplicaClient, ReplicaLostError
from paddock.replica.server import ReplicaServer
from paddock.spec.events import Delta, Finished, Started
from paddock.spec.requests import ClassifyRequest, GenerateRequest, TextPrompt
from paddock.spec.sampling import Sampling
from paddock.telemetry import request_id
from tests.support.scripted_backend import QUESTION, ScriptedBackend, make_status, until

pytestmark = pytest.mark.anyio

SECRET = "the-secret"


@asynccontextmanager
async def serving(transport="tcp", **options):
    backend, handlers = ScriptedBackend(), set()
    server = ReplicaServer(backend, SECRET, **options)

    async def handle(reader, writer):
        handlers.add(asyncio.current_task())
        await server.handle(reader, writer)

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if transport == "unix":
            listener = await asyncio.start_unix_server(handle, address := Path(folder, "socket"))
        else:
            listener = await asyncio.start_server(handle, "127.0.0.1", 0)
            address = url_of(listener)
        client = ReplicaClient(address, SECRET)
        yield SimpleNamespace(
            backend=backend, address=address, client=client, server=server, listener=listener
        )
        listener.close()
        await until(lambda: all(handler.done() for handler in handlers))


@pytest.fixture(params=["unix", "tcp"])
async def replica(request):
    async with serving(request.param) as replica:
        yield replica


def url_of(listener):
    return f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"


async def post(replica, body, *, signed=None, path=wire.PATH):
    """With another implementation of HTTP, and in chunks, as an ingress may pass it on."""

    async def chunks():
        yield body[:5]
        yield body[5:] + b"\n"

    proof = wire.authorization(SECRET, wire.digest_of(body if signed is None else signed))
    async with httpx2.AsyncClient(trust_env=False, verify=False) as http:
        url, headers = replica.address + path, {"authorization": proof}
        return await http.post(url, content=chunks(), headers=headers)


@asynccontextmanager
async def ingress(*pieces):
    """It gives a client, and the list of what it is sent. It answers with the pieces, and stops."""
    heard = []

    async def handle(reader, writer):
        heard.append(await reader.read(1 << 16))
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0.001)
        await reader.read()
        writer.close()
        heard.append(None)

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as listener:
        yield ReplicaClient(f"{url_of(listener)}/models/a/", SECRET, silence_seconds=0.5), heard
        await until(lambda: None in heard)


def ask(tokens=2, text="Hi", **fields):
    return GenerateRequest(prompt=TextPrompt(text=text), max_tokens=tokens, **fields)


async def collect(client, request):
    return [event async for event in client.call(request)]


async def test_a_request_and_its_events_cross_unchanged(replica):
    replica.backend.text = "é\n\0🐴"
    request = ask(text="naïve\n", sampling=Sampling(logit_bias={7: -1.5}, seed=2**64 - 1))
    assert await collect(replica.client, request) == [
        Started(prompt_tokens=1),
        *[Delta(candidate=0, text="é\n\0🐴")] * 2,
        Finished(prompt_tokens=1, cached_tokens=0, completion_tokens=2),
    ]
    assert (await result_of(replica.client, QUESTION)).computed_tokens == len(QUESTION.state)
    assert replica.backend.requests == [request, QUESTION]


async def test_a_classification_crosses_the_wire(replica):
    request = ClassifyRequest(conversation={"memory": "é🐴"}, replies=("a", "bcd"), formatter={})
    result = await result_of(replica.client, request)
    assert [reply.logits for reply in result.replies] == [(1,), (3,)]
    assert replica.backend.requests == [request]


async def test_the_request_id_reaches_the_backend(replica):
    token = request_id.set("req-1")
    await result_of(replica.client, QUESTION)
    request_id.reset(token)
    await result_of(replica.client, QUESTION)
    assert replica.backend.request_ids == ["req-1", None]


@pytest.mark.parametrize("kind", [ContextLengthError, OutOfMemoryError])
async def test_an_error_keeps_its_class(replica, kind):
    replica.backend.failures = [kind("too much", param="prompt")] * 2
    for call in (collect(replica.client, ask()), result_of(replica.client, QUESTION)):
        with pytest.raises(kind, match="too much") as caught:
            await call
        assert (type(caught.value), caught.value.param) == (kind, "prompt")


@pytest.mark.parametrize("kind", [ValueError, ConnectionResetError])
async def test_a_bug_fails_one_request_and_its_message_stays_private(replica, kind):
    replica.backend.failures = [kind("the user's words")]
    with pytest.raises(PaddockError, match=kind.__name__) as caught:
        await collect(replica.client, ask())
    assert "words" not in caught.value.message
    assert len(await collect(replica.client, ask())) == 4


async def test_the_status_is_current_by_the_time_the_last_event_arrives(replica):
    replica.backend.go_on.clear()
    async with aclosing(replica.client.call(ask(0))) as events:
        await anext(events)
        assert (await replica.client.status()).load.kv_pages_in_use == 1
        replica.backend.go_on.set()
        assert isinstance(await anext(events), Finished)
        assert replica.client.latest_status.load.kv_pages_in_use == 0


async def test_closing_a_stream_cancels_work_that_is_sending_nothing(replica):
    replica.backend.go_on.clear()
    async with aclosing(replica.client.call(ask(0))) as events:
        await anext(events)
        assert replica.backend.active == 1
    await until(lambda: replica.backend.active == 0)


async def test_cancelling_a_decision_cancels_its_work(replica):
    replica.backend.go_on.clear()
    call = asyncio.create_task(result_of(replica.client, QUESTION))
    await until(lambda: replica.backend.active == 1)
    call.cancel()
    await until(lambda: replica.backend.active == 0)


async def test_a_caller_that_stops_reading_holds_up_its_own_call_alone(replica):
    replica.backend.text = "x" * 100_000
    async with aclosing(replica.client.call(ask(2000))) as stalled:
        await anext(stalled)
        for _ in range(20):
            await result_of(replica.client, QUESTION)
        assert replica.backend.yielded < 500
        assert sum([isinstance(event, Delta) async for event in stalled]) == 2000


async def test_events_that_are_ready_together_share_a_write(replica, monkeypatch):
    writes, write = [], asyncio.StreamWriter.write
    monkeypatch.setattr(
        asyncio.StreamWriter, "write", lambda self, data: (writes.append(1), write(self, data))
    )
    assert len(await collect(replica.client, ask(200))) == 202
    assert len(writes) == 3  # the call, the head and the answer


async def test_a_burst_larger_than_the_backlog_is_answered(replica):
    results = await asyncio.gather(*(result_of(replica.client, QUESTION) for _ in range(300)))
    assert len(results) == len(replica.backend.requests) == 300


async def test_hanging_up_fails_calls_in_flight(replica):
    replica.backend.go_on.clear()
    call = asyncio.create_task(result_of(replica.client, QUESTION))
    await until(lambda: replica.backend.active == 1)
    replica.client.hang_up()
    with pytest.raises(UnavailableError):
        await call


async def test_a_wrong_secret_is_refused_before_any_work(replica):
    with pytest.raises(UnauthorizedError):
        await result_of(ReplicaClient(replica.address, "another"), QUESTION)
    assert replica.backend.requests == []


async def test_a_proof_is_good_for_its_own_request_alone():
    async with serving() as replica:
        body = wire.encode(QUESTION)
        assert (await post(replica, body, signed=b"")).status_code == 401
        assert replica.backend.requests == []
        tag, result = (await post(replica, body)).text.splitlines()[-1].split(" ", 1)
        assert (tag, json.loads(result)["computed_tokens"]) == ("event", len(QUESTION.state))


async def test_another_version_is_refused_by_name():
    async with serving() as replica:
        reply = await post(replica, b"", path="/replica/v99")
    assert f"speaks {wire.PATH} and the server /replica/v99" in reply.text


async def test_a_stranger_is_refused_before_its_body_is_read():
    async with serving() as replica:
        reader, writer = await asyncio.open_connection(*replica.listener.sockets[0].getsockname())
        writer.write(b"POST /replica/v2 HTTP/1.1\r\nhost: a\r\ncontent-length: 9999999999\r\n\r\n")
        assert (await reader.readline()).startswith(b"HTTP/1.1 401")
        writer.close()


async def test_a_message_past_the_limit_is_an_error_in_either_direction():
    async with serving(max_message_bytes=2000) as replica:
        with pytest.raises(BodyTooLargeError):
            await collect(replica.client, ask(text="x" * 2000))
        replica.backend.text = "x" * 2000
        with pytest.raises(BodyTooLargeError):
            await collect(replica.client, ask())


@pytest.mark.parametrize("said", [b"", b"not HTTP\r\n\r\n"])
async def test_a_silent_or_senseless_connection_is_dropped(said):
    async with serving(head_seconds=0.01) as replica:
        reader, writer = await asyncio.open_connection(*replica.listener.sockets[0].getsockname())
        writer.write(said)
        assert await reader.read() == b""
        writer.close()


@pytest.mark.parametrize(("step_seconds", "expected"), [(4, 200), (51, 503)])
async def test_a_probe_needs_no_secret_and_fails_when_a_step_hangs(step_seconds, expected):
    async def status():
        return make_status(step_seconds=step_seconds)

    async with serving(hang_seconds=5) as replica:
        replica.backend.status = status
        async with httpx2.AsyncClient(trust_env=False, verify=False) as http:
            reply = await http.get(f"{replica.address}/health")
    assert (reply.status_code, reply.text) == (expected, "")


async def test_draining_refuses_new_calls_and_finishes_the_old(replica):
    replica.backend.go_on.clear()
    call = asyncio.create_task(result_of(replica.client, QUESTION))
    await until(lambda: replica.backend.active == 1)
    draining = asyncio.create_task(replica.server.drain(replica.listener))
    await until(lambda: not replica.listener.is_serving())
    with pytest.raises(ReplicaLostError):
        await replica.client.status()
    assert not draining.done()
    replica.backend.go_on.set()
    await asyncio.gather(call, draining)


async def test_an_ingress_may_cut_the_answer_anywhere_and_never_sees_the_secret():
    body = b'event {"decisions": [], "computed_tokens": 7}\n'
    head = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunks = (b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:3], body[3:-1], body[-1:]))
    async with ingress(head % wire.CONTENT_TYPE, *chunks) as (client, heard):
        assert (await result_of(client, QUESTION)).computed_tokens == 7
    assert heard[0].startswith(b"POST /models/a/replica/v2 ")
    assert SECRET.encode() not in heard[0]


@pytest.mark.parametrize(
    ("said", "error", "message"),
    [
        (b"HTTP/1.1 502 No\r\n\r\n", ReplicaLostError, "HTTP 502"),
        (b"HTTP/1.1 404 No\r\n\r\n", UnavailableError, "HTTP 404. Check the ingress"),
        (b"HTTP/1.1 401 No\r\n\r\n", UnauthorizedError, "this version of Paddock"),
        (b"", ReplicaLostError, "stopped before it answered"),
    ],
)
async def test_an_ingress_that_answers_for_the_replica_or_not_at_all(said, error, message):
    async with ingress(said) as (client, _):
        with pytest.raises(error, match=message):
            await client.status()


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    "fields", [{"text": "\ud83d"}, {"json_schema": nested(220)}, {"json_schema": nested(400)}]
)
async def test_what_json_cannot_carry_is_the_requests_fault(replica, fields):
    with pytest.raises(InvalidRequestError):
        await collect(replica.client, ask(**fields))


async def test_a_missing_replica_is_unavailable(tmp_path):
    with pytest.raises(UnavailableError):
        await ReplicaClient(tmp_path / "none", SECRET).status()
