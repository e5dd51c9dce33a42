"""Uses a real server as people would, with tiny random models, and packs up what it stored.

The archive has the `home`, the files beside it, and `seen.json`: the keys, and a list of requests
with what the server answered.
"""

import io
import json
import lzma
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import paddock
from paddock.model_files.reader import read_model_file
from tests.support.checkpoints import edit_weights, make_artifact, make_checkpoint
from tests.support.scripted_front import http_client, wait_until
from tests.support.server import WITH_ANY_JUDGE, running_server

KEY = "the-stored-homes-admin-key"
ELSEWHERE = "/srv/paddock"  # stands in the records for the folder that the home was made in
CONFIG = """\
home = "home"
api-key-file = "key.txt"
max-context = 2048
kv-cache-mb = 16
judge = "tiny-bf16_v1"
evaluate = false
eligibility = ["num_battles>=2"]
"""
MODEL_FILE = """\
model_repo: example/tiny
model_name: tiny-q4
quantization: q4
generation_params: {temperature: 0.9, best_of: 2, max_input_tokens: 96, max_output_tokens: 4}
formatter:
  memory_template: "<|im_start|>system\\n{bot_name}: {memory}<|im_end|>\\n"
  truncate_by_message: true
resources: {cpus: 1}
autoscaling: {min_replicas: 0, max_replicas: 2}
openai_defaults: {temperature: 0.5}
"""
TEXT = "The keeper lit the lamp, and the café's bell rang."
CONVERSATION = {
    "bot_name": "Mara",
    "memory": "Mara keeps a lighthouse. 灯台",
    "chat_history": [{"sender": "user", "message": "May I come in? 🙂"}],
}
SHORT = {"best_of": 1, "max_input_tokens": 96, "max_output_tokens": 4}
# Three layers, since `q4` keeps the first and the last at 8 bits.
SHAPE = {"num_hidden_layers": 3, "intermediate_size": 64, "tie_word_embeddings": True}


def make_home():
    """The archive's bytes."""
    with tempfile.TemporaryDirectory() as scratch:
        scratch = Path(scratch).resolve()
        (kept := scratch / "kept").mkdir()
        for name, text in {
            "paddock.toml": CONFIG,
            "model.yaml": MODEL_FILE,
            "key.txt": KEY,
        }.items():
            (kept / name).write_text(text)
        model_file = read_model_file(kept / "model.yaml").model_dump(mode="json")
        flags = ("--config", kept / "paddock.toml", "--max-kl", 10, "--target-latency", 0.001)
        with running_server(
            None, *flags, home=kept / "home", program=WITH_ANY_JUDGE, env={"PADDOCK_JUDGE": ""}
        ) as server:
            keys = _use(server.url, scratch, model_file["models"][0])
            seen = {"keys": keys, "model_file": model_file, "exchanges": _look(server.url)}
        (kept / "seen.json").write_text(json.dumps(seen).replace(str(scratch), ELSEWHERE))
        _tidy(kept / "home", scratch)
        return _pack(kept, scratch)


def _use(url, scratch, from_file):
    tiny = _checkpoint(scratch / "tiny")
    reward = _checkpoint(scratch / "reward", num_hidden_layers=1, num_labels=1)
    # Ready-made, or its manifest would have this folder's path.
    reward = make_artifact(reward, scratch / "ready" / "reward", "bf16")
    with paddock.Client(url, KEY) as admin:
        ada = admin.create_key("ada", max_submissions=4, requests_per_minute=60_000)
        gone = admin.create_key("an-app", "client")
        admin.revoke_key(gone.key_id)
        with paddock.Client(url, ada.key) as developer:
            q4 = developer.wait(developer.submit(tiny, **from_file)).submission_id
            developer.promote("adas-best", q4)
        bf16 = admin.submit(
            tiny, model_name="tiny-bf16", quantization="bf16", generation_params=SHORT
        )
        q8 = admin.submit(
            tiny,
            model_name="tiny-q8",
            quantization="q8",
            reward_model=str(reward),
            generation_params=SHORT | {"best_of": 2},
        )
        admin.wait(bf16)
        admin.wait(q8)
        admin.promote("default", q8)
        admin.pin(q8)
        _play(admin, [q8, q4, bf16])
        admin.submit_blend([q8, q4], model_name="both")
        admin.deactivate(admin.wait(admin.resubmit(bf16, model_name="resting")).submission_id)
        admin.teardown(admin.wait(admin.resubmit(bf16, model_name="gone")).submission_id)
        (scratch / "empty").mkdir()
        *_, broken = admin.follow(admin.submit(str(scratch / "empty")))
        assert broken.status == "failed"
    return {"admin": KEY, "developer": ada.key, "revoked": gone.key}


def _checkpoint(folder, **config):
    """Its weights are coarse, so that the archive is small."""
    with edit_weights(make_checkpoint(folder, **SHAPE | config)) as weights:
        for weight in weights.values():
            weight.mul_(8).round_().div_(8)
    return folder


def _play(admin, ids):
    for number in range(9):
        voter, pair = f"voter-{number % 2}", (ids[number % 3], ids[(number + 1) % 3])
        battle = admin.battle(CONVERSATION, user_id=voter, pair=pair)
        admin.vote(battle.battle_id, ("left", "right", "tie", "left")[number % 4], user_id=voter)
    admin.give_feedback(ids[0], True, "Très bien", reply="Come in.", user_id="voter-0")
    admin.give_feedback(ids[0], False, user_id="voter-1")
    admin.evaluate(ids[0], battles=4)
    record = admin.wait(ids[0], background=True)
    assert {each.status for each in record.stages if each.background} == {"done"}, record.stages
    for source in ("people", "judge"):
        votes = len(list(admin.battles(source=source)))
        wait_until(lambda s=source, n=votes: admin.leaderboard(source=s).num_votes == n)


def _look(url):
    """Reads all that is stored, and asks each model what does not depend on a random draw."""
    with http_client(url, KEY) as http:
        ids = list(http.get("/models/").json())
        paths = ["/models/", "/keys", "/v1/models/default", "/v1/models/adas-best"]
        paths += [f"{route}/{id}" for id in ids for route in ("/models", "/feedback")]
        paths += [
            f"{route}?source={source}"
            for route in ("/leaderboard", "/arena/battles")
            for source in ("people", "judge")
        ]
        exchanges = [{"path": path, "reply": _ask(http, path)} for path in paths]
        for id in ("tiny-q8_v1", "tiny-q4_v1", "tiny-bf16_v1"):
            body = {"model": id, "prompt": TEXT, "echo": True, "logprobs": 0, "max_tokens": 0}
            scores = _ask(http, "/v1/completions", body)["choices"][0]["logprobs"]
            scores = {key: scores[key] for key in ("tokens", "token_logprobs")}
            reply = {"choices": [{"logprobs": scores}]}
            exchanges.append({"path": "/v1/completions", "body": body, "reply": reply})
            path, body = f"/models/{id}/chat", CONVERSATION | {"seed": 0}
            reply = {"model_input": _ask(http, path, body)["model_input"]}
            exchanges.append({"path": path, "body": body, "reply": reply})
    return exchanges


def _ask(http, path, body=None):
    return http.request("POST" if body else "GET", path, json=body).raise_for_status().json()


def _tidy(home, scratch):
    """Leaves the database and the store, with no trace of where they were made."""
    with closing(sqlite3.connect(home / "paddock.db", isolation_level=None)) as db:
        columns = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
        for table, column in db.execute(f"{columns} WHERE t.type = 'table'").fetchall():
            db.execute(
                f'UPDATE "{table}" SET "{column}" = replace("{column}", :old, :new) '
                f'WHERE instr("{column}", :old)',
                {"old": str(scratch), "new": ELSEWHERE},
            )
        db.execute("VACUUM")
    for path in home.iterdir():
        if path.name not in ("paddock.db", "artifacts"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _pack(kept, scratch):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", dereference=True) as archive:
        for path in sorted(kept.iterdir()):
            archive.add(path, path.name, filter=anonymous)
    for path in filter(Path.is_file, kept.rglob("*")):
        for place in (scratch, Path.cwd(), Path.home(), sys.prefix):
            assert f"{place}/".encode() not in path.read_bytes(), f"{path.name} names {place}"
    assert b'"int4_panels"' in packed.getvalue()
    return lzma.compress(packed.getvalue())
