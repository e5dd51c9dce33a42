"""`paddock run` as a process: starting, signals, crashes and what is left afterwards."""

import os
import shutil
import signal
import socket
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import psutil
import pytest

from tests.support.processes import children, has_ended
from tests.support.scripted_front import wait_until
from tests.support.server import PADDOCK, running_server, starting_server

pytestmark = pytest.mark.slow

SMALL = ("--threads", 1, "--max-context", 256, "--kv-cache-mb", 64)


def until(condition):
    deadline = time.monotonic() + 120  # only turns a hang into a failure
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def get(server, path):
    return httpx2.get(server.url + path, timeout=120, trust_env=False)


def post(server, path, body):
    return httpx2.post(server.url + path, json=body, timeout=120, trust_env=False)


def complete(server, **fields):
    body = {"model": "default", "prompt": "Hello", "max_tokens": 2, "ignore_eos": True, **fields}
    return post(server, "/v1/completions", body)


@contextmanager
def held_stream(server):
    """A request that is certain to be in flight, because its replica is suspended."""
    (replica,) = children("replica", of=server.process.pid)
    replica.suspend()
    body = b'{"model": "default", "prompt": "Hello", "max_tokens": 2, "stream": true}'
    with socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port), 120) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        until(lambda: get(server, "/health").json()["model"]["requests_in_flight"] == 1)
        with connection.makefile("rb") as answer:
            yield replica, answer


def assert_ended_cleanly(server, *processes, status=0):
    assert server.process.wait(120) == status, server.output()
    assert all(has_ended(process) for process in processes)
    assert "Traceback" not in server.output()


def partial_files(home):
    return [*home.glob("artifacts/.paddock-partial-*"), *home.glob("scratch/*")]


def test_several_models_are_served_and_described(tiny_checkpoint, tiny_artifact, tmp_path):
    first = shutil.copytree(tiny_checkpoint, tmp_path / "first")
    (first / "chat_template.jinja").unlink()  # no stage needs one
    flags = ("--model", tiny_artifact, *SMALL, "--stress-requests", 2)
    # Never a fork, so that one whole life includes Python's own start and end.
    with running_server(first, *flags, home=tmp_path / "home", program=PADDOCK) as server:
        health = get(server, "/health").json()
        assert (health["model"]["id"], health["max_tokens"]) == ("first_v1", 256)
        assert get(server, "/ready").status_code == 200
        for name in ("first_v1", str(first), str(tiny_artifact)):
            assert complete(server, model=name).status_code == 200
        assert get(server, "/health").json()["model"]["kv_pages_in_use"] == 0

        server.wait_for("Stop with Ctrl-C")
        output = server.output()
        assert f"Home folder: {tmp_path / 'home'}" in output
        assert f"paddock chat --url {server.url}" in output
        assert output.count("fidelity: mean KL") == output.count("2 passed, 0 failed") == 2
        assert "Hello" not in output

        assert len(children(of=server.process.pid)) == 2
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        for name, status in (("default", 400), (str(tiny_artifact), 200)):
            assert (
                post(server, "/v1/chat/completions", chat | {"model": name}).status_code == status
            )
        descendants = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert_ended_cleanly(server)
        assert [each for each in descendants if each.is_running()] == []  # not even as zombies


def test_ctrl_c_lets_requests_finish_and_turns_new_ones_away(tiny_artifact, tmp_path):
    with (
        running_server(tiny_artifact, *SMALL, home=tmp_path) as server,
        held_stream(server) as (replica, answer),
    ):
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
        until(lambda: get(server, "/ready").status_code == 503)
        assert complete(server).status_code == 503
        replica.resume()
        text = answer.read()
        assert b"[DONE]" in text
        assert b'"error"' not in text
        assert_ended_cleanly(server, replica)


@pytest.mark.parametrize("how", ["time limit", "second signal"])
def test_a_drain_can_be_cut_short(tiny_artifact, tmp_path, how):
    flags = ("--drain-seconds", 0.2 if how == "time limit" else 3600, "--hang-seconds", 3600)
    with (
        running_server(tiny_artifact, *SMALL, *flags, home=tmp_path) as server,
        held_stream(server) as (replica, answer),
    ):
        server.process.terminate()
        server.wait_for("Stopping: waiting")
        if how == "second signal":
            server.process.terminate()
        else:
            assert answer.read().startswith(b"HTTP/1.1 503")
        assert_ended_cleanly(server, replica)
        assert "requests unfinished" in server.output()


@pytest.mark.parametrize("child", ["runtimes", "replica"])
def test_health_answers_and_a_signal_is_obeyed_while_starting(tiny_artifact, tmp_path, child):
    with starting_server(tiny_artifact, *SMALL, home=tmp_path) as server:
        (process,) = until(lambda: children(child, of=server.process.pid))
        process.suspend()
        assert get(server, "/health").json()["ready"] is False
        assert get(server, "/ready").status_code == complete(server).status_code == 503
        server.process.terminate()
        assert_ended_cleanly(server, process)


def test_a_replica_and_its_socket_go_when_the_server_is_killed(tiny_artifact, tmp_path):
    with running_server(tiny_artifact, *SMALL, home=tmp_path) as server:
        (replica,) = children(of=server.process.pid)
        path = next(each.laddr for each in replica.net_connections("unix") if each.laddr)
        server.process.kill()
        until(lambda: has_ended(replica))
        assert not Path(path).parent.exists()


def test_partial_files_do_not_outlast_a_stop_or_the_next_start(
    tiny_checkpoint, tiny_artifact, tmp_path
):
    for number in (signal.SIGTERM, signal.SIGKILL):
        with starting_server(tiny_checkpoint, *SMALL, home=tmp_path) as server:
            until(
                lambda: any("weights.bin" in names for *_, names in os.walk(tmp_path / "scratch"))
            )
            (job,) = children(of=server.process.pid)
            server.process.send_signal(number)
            server.process.wait(120)
            until(lambda: has_ended(job))  # noqa: B023
        assert bool(partial_files(tmp_path)) == (number == signal.SIGKILL)
    with running_server(tiny_artifact, *SMALL, home=tmp_path):
        assert partial_files(tmp_path) == []


def test_a_killed_replica_is_reported_and_serves_again(tiny_artifact, tmp_path):
    with running_server(tiny_artifact, *SMALL, home=tmp_path) as server:
        with held_stream(server) as (replica, answer):
            replica.kill()
            assert answer.read().startswith(b"HTTP/1.1 503")
        server.wait_for("(?s)replica was ended by SIGKILL.*replica restarted")
        assert complete(server).status_code == 200
        assert get(server, "/health").json()["model"]["restarts"] == 1
        wait_until(lambda: "A replica was ended by SIGKILL" in get(server, "/models/default").text)


def test_a_taken_port_fails_before_any_work(tiny_checkpoint, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with starting_server(tiny_checkpoint, "--port", port, home=tmp_path / "home") as server:
            assert_ended_cleanly(server, status=1)
            assert f"Error: Port {port} is taken" in server.output()
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("org/never-downloaded", (), "HF_HUB_OFFLINE"),
        ("./no/such/folder", (), "There is no folder"),
        ("{artifact}", ("--home", "{artifact}/config.json/home"), "another with --home"),
        ("{artifact}", ("--kv-cache-mb", "16000000"), "--kv-cache-mb"),
        ("{checkpoint}", ("--max-kl", "0"), "--max-kl"),
    ],
)
def test_a_failure_names_its_cause(tiny_artifact, tiny_checkpoint, tmp_path, model, flags, message):
    paths = {"artifact": tiny_artifact, "checkpoint": tiny_checkpoint}
    words = [word.format(**paths) for word in (model, *flags)]
    with starting_server(*words, home=tmp_path, env={"HF_HUB_OFFLINE": "1"}) as server:
        assert_ended_cleanly(server, status=1)
        assert message in server.output().partition("Error: ")[2]
    assert partial_files(tmp_path) == []
