"""What battles, thumbs, edits and regenerations become, and that TRL trains on it."""

import json

import pytest

from paddock.spec.events import Delta
from paddock.training.example_files import read_labelled_file
from tests.support.scripted_arena import scripted_arena
from tests.support.scripted_front import FINISHED, STARTED, ScriptedService

FORMS = ("pairs", "conversations", "kto")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    with scripted_arena("a", "b", store_turns=1) as arena:
        arena.vote_for("a")
        talker, http = arena.enter("c"), arena.front.http

        def turn(message, reply, **more):
            talker.say, messages = reply, [{"role": "user", "content": message}]
            body = {"model": "c", "messages": messages} | more
            return http.post("/v1/chat/completions", json=body).json()["id"]

        def tell(id, **feedback):
            http.post("/feedback/c_v1", json={"reply_id": id} | feedback).raise_for_status()

        tell(turn("One", "liked"), thumbs_up=True)
        tell(turn("One", "disliked"), thumbs_up=False)
        tell(turn("Two", "typo"), edited_reply="mended")
        tell(turn("Three", "dull"), replaced_by=turn("Three", "fresh"))
        tell(turn("Four", "stale"), replaced_by=turn("Five", "unrelated"))
        tell(turn("Six", "tool", tools=[{"function": {"name": "f"}}]), thumbs_up=True)
        tell(mourned := turn("Seven", "missed"), replaced_by=turn("Seven", "other"))
        tell(mourned, thumbs_up=True)
        arena.enter("guarded", "rude", guard={})
        for model in ("guarded", "guarded:character"):
            turn("Eight", "", model=model)
        script = [STARTED, Delta(candidate=0, text="cut o", finish_reason="length"), FINISHED]
        arena.front.platform.runtime.services["c_v1"] = cut = ScriptedService()
        cut.script = script
        assert arena.admin.turn(turn("Nine", "")).reply == "cut o"
        for wrong in ({}, {"edited_reply": "No id"}):
            assert http.post("/feedback/c_v1", json=wrong).status_code == 422
        for form in FORMS:
            arena.command("export", "--format", form, "--out", folder / f"{form}.jsonl")
    return {form: folder / f"{form}.jsonl" for form in FORMS}


def said(path, *keys):
    rows = map(json.loads, path.read_text().splitlines())
    return sorted(
        tuple(row[key][-1]["content"] if isinstance(row[key], list) else row[key] for key in keys)
        for row in rows
    )


def test_each_sign_of_a_preference_makes_a_pair(files):
    assert said(files["pairs"], "prompt", "chosen", "rejected", "source") == [
        ("Hello", "I am a", "I am b", "people"),
        ("One", "liked", "disliked", "thumbs"),
        ("Three", "fresh", "dull", "regeneration"),
        ("Two", "mended", "typo", "edit"),
    ]


def test_conversations_end_in_the_models_whole_replies_that_nobody_turned_down(files):
    ends = [reply for (reply,) in said(files["conversations"], "messages")]
    assert ends == ["I am a", "fresh", "liked", "mended", "missed", "other", "unrelated"]


def test_labels_are_given_only_where_someone_gave_one(files):
    good = ("I am a", "liked", "mended", "missed")
    bad = ("I am b", "disliked", "dull", "stale", "typo")
    expected = dict.fromkeys(good, True) | dict.fromkeys(bad, False)
    assert dict(said(files["kto"], "completion", "label")) == expected
    assert {each.reply: each.is_good for each in read_labelled_file(files["kto"])} == expected


@pytest.mark.verify
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("trainer", "form"),
    [("SFT", "conversations"), ("DPO", "pairs"), ("Reward", "pairs"), ("KTO", "kto")],
)
def test_trls_own_trainer_takes_a_step(trainer, form, files, tiny_checkpoint, tmp_path):
    trl, datasets = (pytest.importorskip(name) for name in ("trl", "datasets"))
    config = getattr(trl, f"{trainer}Config")(
        output_dir=tmp_path,
        max_steps=1,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
    )
    rows = datasets.Dataset.from_json(str(files[form]), cache_dir=str(tmp_path))
    run = getattr(trl, f"{trainer}Trainer")(str(tiny_checkpoint), args=config, train_dataset=rows)
    before = [each.detach().clone() for each in run.model.parameters()]
    result = run.train()
    assert (result.global_step, result.training_loss > 0) == (1, True)
    assert any((old != new).any() for old, new in zip(before, run.model.parameters(), strict=True))
