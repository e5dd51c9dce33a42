"""Uses a server as people would, until it has stored one of everything, and notes its answers.

The models are made in the current folder, which must be the server's too.
"""

import shutil
from pathlib import Path

import paddock
from tests.releases.tiny_models import coarse_checkpoint, train_head
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edit_config, make_artifact
from tests.support.scripted_front import http_client, wait_until
from tests.support.sentence_models import make_classifier, make_embedder

KEY = "the-stored-homes-admin-key"
TEXT = "The keeper lit the lamp, and the café's bell rang."
CONVERSATION = {
    "bot_name": "Mara",
    "memory": "Mara keeps a lighthouse. 灯台",
    "chat_history": [{"sender": "user", "message": "May I come in? 🙂"}],
}
SHORT = {"best_of": 1, "max_input_tokens": 96, "max_output_tokens": 4}
Q8, Q4, BF16, ADAPTER = "tiny-q8_v1", "tiny-q4_v1", "tiny-bf16_v1", "adapter_v1"
ONCE = {"Idempotency-Key": "only-once"}


def use_server(url, from_file):
    """What `seen.json` holds of it."""
    tiny = coarse_checkpoint(Path("tiny"))
    with paddock.Client(url, KEY) as admin, http_client(url, KEY) as http:
        keys = {"admin": KEY} | _submit_whole_models(admin, url, tiny, from_file)
        _submit_what_fails(admin, tiny)
        _submit_what_is_built_on_them(admin, http, tiny)
        with_pytorch = _submit_for_pytorch(admin, http, tiny)
        _play(admin, [Q8, Q4, BF16])
        keys["app"] = _run_a_canary(admin, url)
        response = ask(http, "/v1/responses", {"input": "Hello", "max_output_tokens": 16})["id"]
        answers = _ask_models(http)
        # Asking a model changes the usage and the turns, so a later server is read before that.
        exchanges = [*_read_records(http, response), *answers]
    return {"keys": keys, "exchanges": exchanges, "with_pytorch": with_pytorch}


def ask(http, path, body=None):
    reply = http.request("POST" if body else "GET", path, json=body)
    assert reply.is_success, f"{path}: {reply.text}"
    return reply.json()


def _submit_whole_models(admin, url, tiny, from_file):
    reward = coarse_checkpoint(Path("reward"), num_hidden_layers=1, num_labels=2)
    # Ready-made, or its manifest would have this folder's path.
    reward = make_artifact(reward, Path("ready", "reward").resolve(), "bf16")
    ada = admin.create_key("ada", max_submissions=4, requests_per_minute=60_000)
    gone = admin.create_key("an-app", "client")
    admin.revoke_key(gone.key_id)
    with paddock.Client(url, ada.key) as developer:
        developer.wait(developer.submit(tiny, **from_file))
        developer.promote("adas-best", Q4, force=True)
    admin.submit(tiny, model_name="tiny-bf16", quantization="bf16", generation_params=SHORT)
    admin.submit(
        tiny,
        model_name="tiny-q8",
        quantization="q8",
        reward_model=str(reward),
        reward_label="LABEL_0",
        generation_params=SHORT | {"best_of": 2},
    )
    admin.wait(BF16)
    admin.wait(Q8)
    admin.promote("default", Q8, force=True)
    admin.pin(Q8)
    admin.submit_blend([Q8, Q4], model_name="both")
    admin.deactivate(admin.wait(admin.resubmit(BF16, model_name="resting")).submission_id)
    admin.teardown(admin.wait(admin.resubmit(BF16, model_name="gone")).submission_id)
    return {"developer": ada.key, "revoked": gone.key}


def _submit_what_fails(admin, tiny):
    """Its upload stays in the store."""
    with edit_config(broken := shutil.copytree(tiny, Path("broken"))) as config:
        config["num_hidden_layers"] += 1
    *_, record = admin.follow(admin.submit(broken))
    assert record.status == "failed"


def _submit_what_is_built_on_them(admin, http, tiny):
    """An adapter with tokens of its own, the same merged, a trained reward and a guard."""
    # An upload cannot be a base. This one shares the artifact that the upload left.
    base = admin.submit(str(tiny.resolve()), model_name="base", generation_params=SHORT)
    admin.wait(base)
    save_adapter(tiny, lora := Path("lora"), new_tokens=2, saving={"save_embedding_layers": True})
    recipe = {"base": base, "generation_params": SHORT}
    admin.submit(lora, model_name="adapter", **recipe)
    merged = admin.submit(lora, model_name="merged", merge=True, quantization="bf16", **recipe)
    train_head("reward", tiny, head := Path("head").resolve())
    ranked = {"reward_model": str(head), "generation_params": SHORT | {"best_of": 2}}
    admin.wait(admin.resubmit(BF16, model_name="ranked", **ranked))
    body = {"model_name": "guarded", "guard": {"threshold": 0.9, "fallback": "Let us not."}}
    guarded = http.post(f"/models/{BF16}/resubmit", json=body, headers=ONCE).raise_for_status()
    admin.wait(guarded.json()["submission_id"])
    assert admin.wait(ADAPTER).adapter.startswith("served beside")
    assert admin.wait(merged).adapter.startswith("merged")


def _submit_for_pytorch(admin, http, tiny):
    """They are left inactive, since each takes seconds to load."""
    embedder, reranker = make_embedder(Path("embedder")), make_classifier(Path("reranker"))
    on_torch = {"backend": "transformers", "generation_params": SHORT}
    ids = [admin.submit(embedder), admin.submit(reranker)]
    ids.append(admin.submit(tiny, model_name="on-torch", **on_torch))
    assert [admin.wait(id).model_kind for id in ids] == ["embedding", "reranker", "chat"]
    vectors = {"model": ids[0], "input": "The keeper lit the lamp."}
    ranks = {"model": ids[1], "query": "A lamp", "documents": ["A bell"]}
    exchanges = [
        _exchange(http, "/v1/embeddings", vectors, "data"),
        _exchange(http, "/v1/rerank", ranks, "results"),
        _logprobs(http, ids[2]),
    ]
    for id in ids:
        admin.deactivate(id)
    return exchanges


def _play(admin, ids):
    for number in range(9):
        voter, pair = f"voter-{number % 2}", (ids[number % 3], ids[(number + 1) % 3])
        battle = admin.battle(CONVERSATION, user_id=voter, pair=pair)
        admin.vote(battle.battle_id, ("left", "right", "tie", "left")[number % 4], user_id=voter)
    admin.give_feedback(ids[0], True, "Très bien", reply="Come in.", user_id="voter-0")
    admin.give_feedback(ids[0], False, user_id="voter-1")
    # By chance, two in five count in the retirement test. Some must, to fill their column.
    admin.evaluate(ids[0], battles=32)
    record = admin.wait(ids[0], background=True)
    assert {each.status for each in record.stages if each.background} == {"done"}, record.stages
    for source in ("people", "judge"):
        votes = len(list(admin.battles(source=source)))
        wait_until(lambda s=source, n=votes: admin.leaderboard(source=s).num_votes == n)


def _run_a_canary(admin, url):
    """Returns the key of an app, whose users' turns and feedback are stored."""
    admin.promote("trial", Q4, force=True)
    admin.promote("trial", BF16, reason="It is closer to the original.", force=True)
    admin.set_alias_owners("trial", ["admin", "ada"])
    admin.promote("trial", ADAPTER, share=50, force=True)
    key = admin.create_key("chat-app", "client", vouches=True, aliases=["trial"]).key
    with paddock.Client(url, key) as app, http_client(url, key) as http:
        body = {"model": "trial", "messages": [{"role": "user", "content": TEXT}], "max_tokens": 4}
        body |= {"user": "reader", "metadata": {"room": "7"}}
        first, second = (ask(http, "/v1/chat/completions", body)["id"] for _ in range(2))
        app.give_feedback("trial", False, reply_id=first, replaced_by=second, user_id="reader")
        app.give_feedback("trial", False, reply_id=second, user_id="reader")
        app.give_feedback("trial", True, reply_id=second, edited_reply="Ding.", user_id="reader")

    def counts():
        canary = admin.alias("trial").canary
        sides = canary.baseline, canary.candidate
        return [sum(getattr(side, name) for side in sides) for name in ("requests", "thumbs_up")]

    wait_until(lambda: counts() == [2, 1])
    return key


def _read_records(http, response):
    ids = list(ask(http, "/models/"))
    paths = ["/usage?since=2000-01-01&until=2200-01-01", "/turns", f"/v1/responses/{response}"]
    paths += ["/models/", "/keys", "/v1/models/default", "/v1/models/adas-best"]
    paths += ["/aliases", "/aliases/trial"]
    paths += [f"{route}/{id}" for id in ids for route in ("/models", "/feedback")]
    paths += [
        f"{route}?source={source}"
        for route in ("/leaderboard", "/arena/battles")
        for source in ("people", "judge")
    ]
    return [{"path": path, "reply": ask(http, path)} for path in paths]


def _ask_models(http):
    """Only what does not depend on a random draw."""
    chat = CONVERSATION | {"seed": 0}
    return [
        *(_logprobs(http, id) for id in (Q8, Q4, BF16, ADAPTER, "merged_v1")),
        *(
            _exchange(http, f"/models/{id}/chat", chat, "model_input")
            for id in (Q8, Q4, BF16, ADAPTER, "ranked_v1")
        ),
    ]


def _exchange(http, path, body, field):
    return {"path": path, "body": body, "reply": {field: ask(http, path, body)[field]}}


def _logprobs(http, id):
    prompt = f"{TEXT} <new 1> Then it was dark."  # the adapter has that token
    body = {"model": id, "prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0}
    scores = ask(http, "/v1/completions", body)["choices"][0]["logprobs"]
    scores = {key: scores[key] for key in ("tokens", "token_logprobs")}
    return {"path": "/v1/completions", "body": body, "reply": {"choices": [{"logprobs": scores}]}}
