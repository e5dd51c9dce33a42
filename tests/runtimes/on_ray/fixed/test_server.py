"""A real server and a real model on Ray, under the tests that the local one passes."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import paddock
from tests.end_to_end.conftest import client, http, own_client  # noqa: F401
from tests.end_to_end.test_acceptance import run_checks  # noqa: F401
from tests.end_to_end.test_openai_client import *  # noqa: F403
from tests.support.checkpoints import SMOL
from tests.support.ray_cluster import ADDRESS, replica_processes
from tests.support.scripted_front import KEY
from tests.support.server import running_server

pytestmark = pytest.mark.verify


@pytest.fixture(scope="module")
def server(store_url, smol_artifact, private):
    """The workers can see neither the home nor the model's folder."""
    folder = shutil.copytree(smol_artifact, private / "smol")
    (private / "smol.yaml").write_text(f"{{model_repo: ./{folder.name}, model_name: {SMOL}}}")
    flags = ["--runtime=ray", f"--ray-address={ADDRESS}", f"--artifact-url={store_url}"]
    flags += ["--max-context=1024", "--max-queue=8"]
    with running_server(
        private / "smol.yaml", *flags, home=private / "home", api_key=KEY
    ) as server:
        yield server
        with paddock.Client(server.url, KEY) as admin:
            admin.teardown(admin.submissions()[0].submission_id, force=True)


def test_the_decision_checks(server, run_checks):  # noqa: F811
    report = run_checks(server, "auth,chunking,queue,maxreq,fit,maxone", 300, "--repeats", "1")
    for check in ("auth", "chunking", "queue", "maxone"):
        assert report[check]["pass"], report[check]
    assert {run["status"] for run in report["maxreq"]["runs"]} == {200}
    assert {status for _, status, _ in report["fit"]["probes"]} == {200, 422}


def test_a_rolling_update_under_load_fails_no_request(client, own_client):  # noqa: F811
    (before,) = replica_processes()
    done = threading.Event()

    def keep_asking(number):
        answers = 0
        while not done.is_set():
            chunks = client.chat.completions.create(
                model=SMOL,
                messages=[{"role": "user", "content": f"Count from {number}."}],
                max_tokens=16,
                stream=True,
            )
            assert [chunk.choices[0].finish_reason for chunk in chunks][-1]
            answers += 1
        return answers

    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(keep_asking, range(4))
        try:
            own_client.redeploy(own_client.submissions()[0].submission_id)
            before.wait(120)
        finally:
            done.set()
        print("requests during the update:", sum(counts))
    (model,) = own_client.cluster().models
    assert [replica.state for replica in model.replicas] == ["running"]
