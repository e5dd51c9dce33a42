"""Model files and the cluster report, through the commands."""

import json
import subprocess

import pytest
from typer.testing import CliRunner

from paddock.cli.main import app
from tests.support.scripted_front import KEY, http_client, scripted_front
from tests.support.server import PADDOCK, clean_environment, running_server

TWO_MODELS = """\
llm_configs:
- model_loading_config: {model_id: acme/a}
  engine_kwargs: {dtype: half}
- model_loading_config: {model_id: acme/b}
"""


def invoke(*words):
    environment = {"PADDOCK_API_KEY": KEY}
    return CliRunner().invoke(app, list(map(str, words)), env=environment, catch_exceptions=False)


def test_check_prints_the_submissions_and_the_warnings(tmp_path):
    (file := tmp_path / "m.yaml").write_text(TWO_MODELS)
    found = json.loads(invoke("check", file, "--json", "--max-replicas=3").stdout)
    assert [model["autoscaling"]["max_replicas"] for model in found["models"]] == [3, 3]
    plain = invoke("check", file)
    assert "model_repo: acme/b" in plain.stdout
    assert plain.stderr == f"Warning: {found['warnings'][0]}\n"


def test_submit_sends_every_model_of_a_file_and_cluster_shows_the_machine(tmp_path):
    (file := tmp_path / "m.yaml").write_text(TWO_MODELS)
    with scripted_front() as front, http_client(front.url, KEY) as http:
        ids = invoke("submit", file, "--gpus=0", "--best-of=2", "--url", front.url).stdout.split()
        assert ids == ["acme-a_v1", "acme-b_v1"]
        record = http.get(f"/models/{ids[1]}").json()
        assert (record["resources"]["gpus"], record["best_of"]) == (0, 2)

        assert "this machine  1" in invoke("cluster", "--url", front.url).stdout
        key = http.post("/keys", json={"user": "ann", "role": "developer"}).json()["key"]
        assert http.get("/cluster", headers={"authorization": f"Bearer {key}"}).status_code == 403


@pytest.mark.slow
def test_an_aviary_file_serves_on_a_cpu_with_flags_alone(shared_dir, smol_artifact, tmp_path):
    file = shared_dir / "data/model-files/aviary-0.2-mpt-7b-chat.yaml"
    command = [*PADDOCK, "run", file, "--port=0", f"--home={tmp_path}", "--accelerator-type=Z9"]
    refused = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert (refused.returncode, "1 GPU, type Z9" in refused.stderr) == (1, True)

    flags = (f"--model-repo={smol_artifact}", "--gpus=0", "--stress-requests=0")
    with (
        running_server(file, *flags, home=tmp_path) as server,
        http_client(server.url, None) as http,
    ):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"model": "mosaicml/mpt-7b-chat", "messages": messages, "max_tokens": 30, "seed": 1}
        reply = http.post("/v1/chat/completions", json=body).json()
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert reply["usage"]["prompt_tokens"] > 70  # the file's long system message, not the model's
