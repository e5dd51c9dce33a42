"""What the local runtime does beyond the contract: processes, sockets and supervision."""

import asyncio
import dataclasses
import itertools
import logging
import os
import shutil
import signal
import stat
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from paddock.artifacts.folder_store import FolderStore
from paddock.artifacts.index import Index
from paddock.artifacts.manifest import WEIGHTS_FILE
from paddock.backends.protocol import result_of
from paddock.concurrency import call_off
from paddock.errors import DamagedObjectError, OutOfMemoryError, PaddockError, UnavailableError
from paddock.replica.client import ReplicaClient
from paddock.runtimes.local.job import start_child
from paddock.runtimes.local.replicas import Backoff, ReplicaProcess
from paddock.runtimes.local.runtime import LocalRuntime
from paddock.spec.deployment import EngineOptions, ReplicaSpec
from paddock.spec.requests import ChatPrompt
from paddock.spec.service import ServiceSpec
from tests.support.backends import loaded_on, reply_to
from tests.support.processes import children, has_ended
from tests.support.sample_jobs import OBEY, Instruction
from tests.support.scripted_backend import QUESTION, make_status, until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
async def runtime():
    runtime = LocalRuntime(hang_seconds=4, backoff=Backoff(first=0.01, longest=0.03))
    yield runtime
    await runtime.close()


def spec_of(artifact):
    engine = EngineOptions(threads=1)
    return ServiceSpec(replica=ReplicaSpec(name="tiny", artifact=artifact, engine=engine))


def logged(caplog, start):
    fields = [record.msg for record in caplog.records if isinstance(record.msg, dict)]
    return [each for each in fields if each["event"].startswith(start)]


def socket_of(process):
    return next(Path(each.laddr) for each in process.net_connections("unix") if each.laddr)


async def test_a_crashed_job_is_logged_with_its_signal_and_last_output(runtime, caplog):
    with pytest.raises(PaddockError, match="SIGABRT"):
        await runtime.run_job(OBEY, Instruction(do="abort", text="last words"), print)
    (entry,) = logged(caplog, "child process died")
    assert "last words" in entry["last_output"]


async def test_a_killed_job_points_to_memory(runtime):
    with pytest.raises(OutOfMemoryError, match="SIGKILL"):
        await runtime.run_job(OBEY, Instruction(do="be killed"), print)


async def test_stray_output_is_harmless_and_logs_are_passed_on(runtime, caplog):
    outcome = await runtime.run_job(OBEY, Instruction(do="chatter", text="hello"), print)
    assert outcome.text == "hello"
    (entry,) = logged(caplog, "said")
    assert (entry["words"], entry["child"]) == ("hello", "job obey")


async def test_what_a_job_started_ends_with_it(runtime):
    outcome = await runtime.run_job(OBEY, Instruction(do="abandon a child"), print)
    with suppress(psutil.NoSuchProcess):
        abandoned = psutil.Process(outcome.pid)
        await until(lambda: has_ended(abandoned))


async def test_modules_in_the_current_folder_are_not_imported(runtime, tmp_path, monkeypatch):
    (tmp_path / "pkgutil.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    assert (await runtime.run_job(OBEY, Instruction(do="", text="fine"), print)).text == "fine"


async def test_an_expected_job_is_imported_before_its_order_and_runs_in_that_process(
    runtime, tmp_path, monkeypatch
):
    (tmp_path / "noisy.py").write_text(
        "import pathlib\n"
        "from tests.support.sample_jobs import obey\n"
        "print('not a reply')\n"
        "pathlib.Path(__file__).with_name('imported').touch()\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    job = dataclasses.replace(OBEY, function="noisy:obey")
    async with runtime.expecting(job):
        await until((tmp_path / "imported").exists)
        (waiting,) = children()
        other, first, second = [
            await runtime.run_job(each, Instruction(do=""), print) for each in (OBEY, job, job)
        ]
    assert other.pid != first.pid == waiting.pid != second.pid


async def test_an_expected_job_that_never_comes_leaves_nothing(runtime):
    async with runtime.expecting(OBEY):
        await until(children)
    assert children() == []


@pytest.mark.parametrize("is_damaged", [False, True])
async def test_a_replica_loads_while_its_artifact_is_verified_and_serves_only_after(
    runtime, tiny_artifact, tmp_path, monkeypatch, is_damaged
):
    (store := FolderStore(tmp_path)).put("tiny", tiny_artifact)
    if is_damaged:
        with (store.path("tiny") / WEIGHTS_FILE).open("r+b") as weights:
            weights.write(b"damage")
    has_loaded, may_verify = asyncio.Event(), threading.Event()
    start, verify = ReplicaProcess.start, Index.verify

    async def noting(spec):
        process = await start(spec)
        has_loaded.set()
        return process

    def held(*arguments):
        may_verify.wait()
        verify(*arguments)

    monkeypatch.setattr(ReplicaProcess, "start", noting)
    monkeypatch.setattr(Index, "verify", held)
    spec = spec_of("tiny").model_copy(update={"store": store.url})
    deploying = asyncio.create_task(runtime.deploy(spec))
    try:
        await until(has_loaded.is_set)
        assert not deploying.done()
    finally:
        may_verify.set()
    if is_damaged:
        with pytest.raises(DamagedObjectError, match="does not match its checksum"):
            await deploying
        assert children() == []
    else:
        assert (await deploying).available


async def test_an_artifact_that_is_gone_is_reported_by_the_store(runtime, tmp_path):
    with pytest.raises(DamagedObjectError, match="not in the store"):
        await runtime.deploy(spec_of("gone").model_copy(update={"store": str(tmp_path)}))
    assert children() == []


async def test_a_replica_is_private_lean_and_tidy(
    runtime, tiny_artifact, tmp_path, monkeypatch, caplog
):
    too_long = tmp_path / ("t" * 110)
    too_long.mkdir()
    tempfile.gettempdir()  # cached now, so that this process keeps its own
    monkeypatch.setenv("TMPDIR", str(too_long))
    monkeypatch.setenv("PADDOCK_API_KEY", "a-clients-key")
    monkeypatch.setenv("PADDOCK_DATABASE_URL", "postgresql://me:s3cret@127.0.0.1/db")
    for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "VLLM_API_KEY", "ANYTHING_ELSE"):
        monkeypatch.setenv(name, "s3cret")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    caplog.set_level(logging.DEBUG, "paddock")
    model = await loaded_on(runtime, spec_of(tiny_artifact))

    (process,) = children("replica")
    socket, environment = socket_of(process), process.environ()
    assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
    assert process.cmdline()[-1] == "paddock.replica"
    assert environment["OPENBLAS_NUM_THREADS"] == "1"
    assert not {"PADDOCK_API_KEY", "PADDOCK_DATABASE_URL"} & environment.keys()
    await reply_to(model, ChatPrompt(messages=[{"role": "user", "content": "Hi"}]))
    [template_worker] = process.children()
    assert "s3cret" not in str([environment, template_worker.environ()])

    await model.close()
    assert not socket.parent.exists()
    imports = [each["line"] for each in logged(caplog, "child output")]
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports}
    assert "tokenizers" in packages
    assert not packages & {"fastapi", "uvicorn", "huggingface_hub", "httpx2", "typer", "torch"}


async def test_a_replica_that_stops_answering_is_replaced(runtime, tiny_artifact, caplog):
    model = await loaded_on(runtime, spec_of(tiny_artifact))
    (process,) = children("replica")
    process.suspend()
    with pytest.raises(UnavailableError):
        await result_of(model, QUESTION)
    await until(lambda: model.replicas.restarts == 1)
    assert has_ended(process)
    assert logged(caplog, "replica hung: it gave no status for 4 s")
    assert len((await result_of(model, QUESTION)).decisions) == 1


async def test_a_step_past_the_limit_counts_as_a_hang(runtime, tiny_artifact, caplog, monkeypatch):
    """The replica seems to compute all the while, so its limit is ten times 4 s."""
    monkeypatch.setattr(ReplicaProcess, "cpu_seconds", itertools.count().__next__)
    model, steps = await loaded_on(runtime, spec_of(tiny_artifact)), [40.1, 39.9, 4.1]

    async def slow(_client):
        if len(steps) == 1:
            monkeypatch.undo()
        return make_status(running_sequences=1, step_seconds=steps.pop())

    await reply_to(model)
    monkeypatch.setattr(ReplicaClient, "status", slow)
    await until(lambda: model.replicas.restarts == 1)
    assert not steps
    assert logged(caplog, "replica hung: one step has run for more than 40 s")


async def test_restarts_back_off_until_one_works(runtime, tiny_artifact, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    artifact = shutil.copytree(tiny_artifact, tmp_path / "artifact")
    model = await loaded_on(runtime, spec_of(artifact))
    artifact.rename(tmp_path / "away")
    children("replica")[0].send_signal(signal.SIGSEGV)

    await until(lambda: len(logged(caplog, "replica did not restart")) == 2)
    with pytest.raises(UnavailableError, match="restarting"):
        await result_of(model, QUESTION)
    assert model.latest_status.load.reserved_bytes == 0
    (tmp_path / "away").rename(artifact)
    await until(lambda: model.replicas.available)

    death, *failures = logged(caplog, "replica")[:3]
    assert death["event"] == "replica was ended by SIGSEGV"
    assert "Segmentation fault" in death["last_output"]
    assert [each["restart_in_seconds"] for each in (death, *failures)] == [0.01, 0.02, 0.03]
    assert model.replicas.restarts == 1


async def test_closing_twice_during_a_restart_leaves_nothing(runtime, tiny_artifact):
    tasks = asyncio.all_tasks()
    model = await loaded_on(runtime, spec_of(tiny_artifact))
    (first,) = children("replica")
    first.kill()
    await until(lambda: set(children("replica")) - {first})
    await asyncio.gather(model.close(), runtime.close())
    assert children() == []
    assert asyncio.all_tasks() == tasks  # a killed child is often gone by now, awaited or not


async def test_a_stop_that_is_cancelled_kills_the_child_and_sees_it_end():
    child = await start_child(OBEY.function)
    psutil.Process(child.pid).suspend()
    stopping = asyncio.create_task(child.stop())
    await asyncio.sleep(0)
    await call_off(stopping)
    assert stopping.cancelled()
    assert not psutil.pid_exists(child.pid)
