"""Models of every kind through one server's pipeline and into its arena."""

import json

import pytest
import torch
import transformers

import paddock
from tests.end_to_end.test_acceptance import run_checks  # noqa: F401
from tests.support.backends import save_as_pickles
from tests.support.checkpoints import SMOL, make_checkpoint
from tests.support.llama_server import REMOTE_KEY, running_llama_server
from tests.support.processes import children
from tests.support.scripted_front import KEY
from tests.support.server import running_server

pytestmark = pytest.mark.slow

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BRIEF = {"max_input_tokens": 96, "max_output_tokens": 8, "best_of": 2}
CONVERSATION = {
    "memory": "Ada reviews films.",
    "bot_name": "Ada",
    "chat_history": [{"sender": "user", "message": "What did you think of the film?"}],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--threads", 1, "--devices", "cpu", "--no-evaluate")
    with running_server(None, *flags, home=tmp_path_factory.mktemp("home"), api_key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def deploy(server):
    with paddock.Client(server.url, KEY) as client:

        def deploy(model, **fields):
            record = client.wait(client.submit(model, **{"generation_params": BRIEF, **fields}))
            assert (record.status, record.stress_check.failures) == ("deployed", ())
            return record

        yield deploy


@pytest.fixture(scope="module")
def native(deploy, tiny_checkpoint):
    record = deploy(tiny_checkpoint)
    assert record.backend == "native"
    return record


def battle(http, *records):
    pair = [record.submission_id for record in records]
    made = http.post("/arena/battles", json={**CONVERSATION, "pair": pair})
    assert made.status_code == 200, made.text
    path = f"/arena/battles/{made.json()['battle_id']}/vote"
    result = http.post(path, json={"winner": "left"}).json()
    assert {result["left_model"], result["right_model"]} == set(pair)
    latest = http.get("/arena/battles").json()["battles"][-1]
    assert (latest["left"], latest["left_reply"]) == (result["left_model"], made.json()["left"])


@pytest.mark.verify
def test_distilgpt2_battles_with_a_real_classifier_picking(deploy, native, own_client, http):
    recipe = BRIEF | {"best_of": 6}
    record = deploy(
        "distilbert/distilgpt2",
        reward_model=SENTIMENT,
        reward_label="POSITIVE",
        generation_params=recipe,
    )
    assert (record.backend, record.model_architecture) == ("transformers", "GPT2LMHeadModel")
    assert (record.model_size, record.fidelity, record.gpu_counts) == ("82M", None, {})
    assert any("native engine cannot run" in line.entry for line in record.logs)
    battle(http, record, native)

    reply = own_client.character_chat(
        CONVERSATION, model=record.submission_id, seed=1, include_candidates=True
    )
    best = max(reply.candidates, key=lambda candidate: candidate.reward)
    assert len({candidate.reward for candidate in reply.candidates}) > 2
    assert reply.model_output == best.text
    tokenizer = transformers.AutoTokenizer.from_pretrained(SENTIMENT)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT)
    ids = tokenizer.encode(reply.reward_input, add_special_tokens=False)
    negative, positive = plain(torch.tensor([ids])).logits[0].tolist()
    assert best.reward == pytest.approx(positive - negative, abs=1e-3)


def test_an_mpt_saved_as_bin_shards_battles(deploy, native, http, tmp_path):
    checkpoint = save_as_pickles(make_checkpoint(tmp_path / "old-mpt", "mpt"), shards=3)
    config = json.loads((checkpoint / "config.json").read_text())
    # As MosaicML published them, naming code that must not be looked for.
    config["architectures"] = ["MPTForCausalLM"]
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_mpt.MPTForCausalLM"}
    (checkpoint / "config.json").write_text(json.dumps(config))
    record = deploy(checkpoint)
    assert (record.backend, record.model_architecture) == ("transformers", "MptForCausalLM")
    battle(http, record, native)


@pytest.mark.programs
def test_a_llama_server_battles_and_its_key_shows_nowhere(
    server, deploy, native, http, smol_checkpoint, tmp_path
):
    with running_llama_server(smol_checkpoint, tmp_path) as remote:
        record = deploy(remote.model, remote={"url": remote.url, "api_key": REMOTE_KEY})
        assert (record.backend, record.model_num_parameters) == ("openai", 134_515_008)
        battle(http, record, native)
        shown = [http.get(f"/models/{record.submission_id}").text, server.output()]
        shown += [f"{p.cmdline()} {p.environ()}" for p in children(of=server.process.pid)]
        assert not any(REMOTE_KEY in text for text in shown)


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.verify)])
def test_the_decision_checks_on_transformers(run_checks, home, tiny_checkpoint, is_real):  # noqa: F811
    """The two searches for the largest request compute too much for a real model on a CPU."""
    model, searches = (SMOL, "") if is_real else (tiny_checkpoint, ",maxreq,fit")
    flags = ("--backend", "transformers", "--max-context", 2048, "--max-decisions", 20)
    flags += ("--max-queue", 4, "--threads", 1)
    with running_server(model, *flags, home=home, api_key=KEY) as server:
        checks = "auth,chunking,queue,maxone" + searches
        report = run_checks(server, checks, 600, "--repeats", "1", "--max-queue", "4")
    assert all(report[check]["pass"] for check in ("auth", "chunking", "queue", "maxone")), report
    if searches:
        assert {run["status"] for run in report["maxreq"]["runs"]} == {200}
        assert 2044 <= report["fit"]["largest_ok_tokens"] <= 2048


@pytest.mark.verify
def test_the_out_of_memory_check_on_transformers(run_checks, home):  # noqa: F811
    flags = ("--backend", "transformers", "--max-context", 8192, "--kv-cache-mb", 48)
    with running_server(SMOL, *flags, "--threads", 1, home=home, api_key=KEY) as server:
        report = run_checks(server, "oom", 5000)
    assert report["oom"]["pass"], report["oom"]
