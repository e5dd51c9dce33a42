"""A real server that is killed, runs out of disk, or loses its store."""

import re
import shutil
import signal
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from paddock import Client
from paddock.errors import StageError, UnavailableError
from paddock.submissions.pipeline import STAGES
from tests.support.hub import MODEL, StandInHub
from tests.support.processes import children, has_ended
from tests.support.scripted_front import wait_until
from tests.support.server import PADDOCK, running_server, starting_server
from tests.support.serving import DYING, SMALL, TURN, partial_files, stored_keys

TOKEN = "hf_NotARealTokenOnlyForThisTest"


@pytest.fixture
def hub():
    hub = StandInHub()
    hub.gate_token = TOKEN
    yield hub
    hub.stop()


def descendants_until_it_dies(server):
    seen = set()
    while server.process.poll() is None:
        with suppress(psutil.Error, subprocess.TimeoutExpired):
            seen |= set(psutil.Process(server.process.pid).children(recursive=True))
            server.process.wait(0.02)
    assert server.process.returncode == -signal.SIGKILL, server.output()
    return seen


@pytest.mark.verify
def test_a_kill_in_each_stage_in_turn(storage, hub, tiny_checkpoint, tmp_path):
    """Each server finishes the last one's submission, and dies in a stage of a new one."""
    files = {path.name: path.read_bytes() for path in tiny_checkpoint.iterdir()}
    home, ids = tmp_path / "home", []
    variables = storage() | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hub")}
    variables |= {"TMPDIR": str(sockets := tmp_path / "t"), "PADDOCK_TARGET_LATENCY": "0.001"}
    sockets.mkdir()
    for number, stage in enumerate((*STAGES, "profile"), start=1):
        hub.publish(files | {"README.md": stage.encode()}, ref=stage)  # so that none is reused
        flags = (*SMALL, "--evaluate" if stage == "profile" else "--no-evaluate")
        program = (*DYING, f"example-tiny_v{number}", stage)
        with starting_server(None, *flags, home=home, env=variables, program=program) as server:
            with Client(server.url) as client:
                for id in ids:
                    client.wait(id)
                with suppress(UnavailableError):
                    client.submit(MODEL, revision=stage, hf_token=TOKEN)
            ids.append(f"example-tiny_v{number}")
            orphans = descendants_until_it_dies(server)
            assert orphans or stage == "download"
            wait_until(lambda: all(map(has_ended, orphans)))  # noqa: B023

    with (
        running_server(None, *SMALL, home=home, env=variables) as server,
        Client(server.url) as client,
    ):
        assert [each.submission_id for each in client.submissions()] == ids
        for id, stage in zip(ids, (*STAGES, "profile"), strict=True):
            record = client.wait(id, background=True)
            assert [change.status for change in record.status_history] == ["pending", "deployed"]
            killed = next(each for each in record.stages if each.name == stage)
            assert killed.status in ("done", "skipped")
            assert killed.attempts == 2 or killed.status == "skipped"
            assert client.character_chat(TURN, model=id).submission_id == id
        assert len(record.latencies) == 2
        assert len(children("replica", of=server.process.pid)) == len(ids)
        assert len(stored_keys(home, variables)) == len(ids)
        assert partial_files(home) == []
        assert TOKEN not in server.output()
    assert list(sockets.iterdir()) == []


@pytest.mark.programs
def test_a_full_disk_is_named_and_the_server_goes_on(tiny_checkpoint, tmp_path):
    (home := tmp_path / "home").mkdir()
    mounting = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=16m none "$0" && exec "$@"')
    if not shutil.which("unshare") or subprocess.run([*mounting, home, "true"]).returncode:
        pytest.skip("needs a small disk: `unshare` cannot mount one here")
    program, is_named = (*mounting, home, *PADDOCK), re.compile("disk is full|No space left").search
    with (
        running_server(None, *SMALL, "--no-evaluate", home=home, program=program) as server,
        Client(server.url) as client,
    ):
        disk = Path(f"/proc/{server.process.pid}/root{home}")
        # This leaves room to record the submission, and not to finish it.
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - 150_000))
        id = client.submit(str(tiny_checkpoint))
        wait_until(lambda: is_named(server.output() + client.submission(id).status_reason), 600)
        (disk / "ballast").unlink()
        try:
            client.wait(id)
        except StageError as failure:
            assert is_named(failure.message)  # noqa: PT017
            id = client.wait(client.resubmit(id)).submission_id
        assert client.character_chat(TURN, model=id).submission_id == id
        assert partial_files(disk) == []
        assert "Traceback" not in server.output()


@pytest.mark.verify
def test_an_s3_outage_is_waited_out(s3_server, tiny_checkpoint, tmp_path):
    variables = s3_server.variables | {"PADDOCK_ARTIFACT_URL": s3_server.new_url()}
    with (
        running_server(None, *SMALL, "--no-evaluate", home=tmp_path, env=variables) as server,
        closing(Client(server.url)) as client,
    ):
        with s3_server.outage():
            id = client.submit(str(tiny_checkpoint))
            entries = (entry for record in client.follow(id) for entry in record.logs)
            assert "Trying again" in next(e.entry for e in entries if e.level == "WARNING")
        assert max(stage.attempts for stage in client.wait(id).stages) > 1
        assert client.character_chat(TURN, model=id).submission_id == id


@pytest.mark.verify
def test_run_reuses_its_submission_mends_its_artifact_and_has_its_home_alone(
    tiny_checkpoint, tmp_path
):
    def default_model():
        with running_server(model, *SMALL, home=home) as server, Client(server.url) as client:
            if len(listed := client.submissions()) == 1:
                with starting_server(None, home=home) as second:
                    second.wait_for("Error: Another Paddock server")
            assert [each.submission_id for each in listed if each.pinned] == [client.model().root]
            return client.model().root

    model, home = shutil.copytree(tiny_checkpoint, tmp_path / "model"), tmp_path / "home"
    assert default_model() == "model_v1"
    (weights,) = home.glob("artifacts/*/weights.bin")
    weights.write_bytes(bytes(weights.stat().st_size))
    assert default_model() == default_model() == "model_v2"
