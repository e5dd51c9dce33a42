import asyncio
import time

import numpy as np
import pytest
import typer

from paddock.cli.compare import _describe, _seconds, _submissions
from paddock.compare.verdict import CLEAR_CHANCE, chance_of_best
from paddock.db.submissions import find
from paddock.errors import FidelityError, UnavailableError
from paddock.spec.character import Dropped
from paddock.spec.progress import Progress
from tests.support.comparisons import Watcher, asked, run
from tests.support.judges import JudgeService, Talker
from tests.support.scripted_front import scripted_platform

pytestmark = pytest.mark.anyio


async def test_models_get_the_same_conversations_and_seeds_and_are_ranked(tmp_path):
    def at_times(request):
        return "rude, sorry" if (request.sampling.seed or 0) % 2 else "fine"

    talkers = {"bad": Talker("rude"), "good": Talker("kind"), "middling": Talker(at_times)}
    watcher = Watcher()
    result = await run(tmp_path, talkers, watcher=watcher)
    assert [(each.model, each.win_ratio) for each in result.ranking] == [
        ("good", 0.875),
        ("middling", 0.5),
        ("bad", 0.125),
    ]
    assert (result.best, result.conversations, result.judge.battles) == ("good", 20, 60)
    assert asked(talkers["bad"]) == asked(talkers["good"])
    assert watcher.seconds_left[0] is None
    assert watcher.seconds_left[-1] >= 0


async def test_models_have_their_whole_context_and_a_cut_is_reported(tmp_path):
    class Rambler(Talker):
        async def generate(self, request):
            async for event in super().generate(request):
                update = {"finish_reason": "length", "dropped": Dropped(messages=1)}
                yield event.model_copy(
                    update={k: v for k, v in update.items() if hasattr(event, k)}
                )

    talkers = {"brief": Talker("kind"), "rambler": Rambler("rude")}
    result = await run(tmp_path, talkers, limit=4)
    assert {(r.prompt.max_input_tokens, r.max_tokens) for r in asked(talkers["brief"])} == {
        (256, 256)
    }
    assert [(each.cut_inputs, each.cut_replies) for each in result.ranking] == [(0, 0), (4, 4)]
    assert "rambler had 4 of its replies cut short" in _describe(result)


async def test_the_judges_check_shows_its_progress(tmp_path):
    watcher, judge, shown = Watcher(), JudgeService(), asyncio.Queue()
    watcher.progress, answer = shown.put_nowait, judge.decide
    first = asyncio.ensure_future(shown.get())

    async def decide_once_it_is_shown(request):
        await first
        return await answer(request)

    judge.decide = decide_once_it_is_shown
    await run(tmp_path, {"one": Talker("a"), "two": Talker("b")}, judge, watcher, limit=1)
    assert first.result() == Progress(task="judge, check", done=0, total=32)


async def test_two_of_a_kind_are_too_close_to_call(tmp_path):
    result = await run(tmp_path, {"one": Talker("same"), "two": Talker("same")})
    assert result.best is None
    assert [each.chance_of_best for each in result.ranking] == pytest.approx([0.5, 0.5])


async def test_a_broken_model_that_fools_the_judge_is_not_named_the_best(tmp_path):
    looping = Talker("kind " * 20)
    result = await run(tmp_path / "a", {"looping": looping, "sound": Talker("rude")})
    assert (result.ranking[0].model, result.ranking[0].win_ratio) == ("looping", 1)
    assert result.best is None
    assert "The judge prefers looping, after 20 conversations. It is plainly" in _describe(result)
    # Models that know no English may all be flagged.
    result = await run(tmp_path / "b", {"looping": looping, "other": Talker("rude " * 20)})
    assert result.best == "looping"


async def test_it_resumes_and_repeats_no_work(tmp_path):
    def tiring(request):
        return UnavailableError("Stopped.") if request.sampling.seed == 12 else "rude"

    with pytest.raises(UnavailableError):
        await run(tmp_path, {"good": Talker("kind"), "bad": Talker(tiring)})
    talkers, judge = {"good": Talker("kind"), "bad": Talker("rude")}, JudgeService()
    assert (await run(tmp_path, talkers, judge)).conversations == 20
    assert [len(asked(each)) for each in talkers.values()] == [4, 8]
    assert len(judge.judge.requests) == 12


async def test_with_no_time_it_plays_one_round_and_claims_nothing(tmp_path):
    talkers = {"good": Talker("kind"), "bad": Talker("rude")}
    result = await run(tmp_path, talkers, deadline=time.monotonic())
    assert (result.conversations, result.ranking[0].model, result.best) == (4, "good", None)


async def test_a_model_that_quantizes_badly_is_compared_unquantized(tmp_path):
    talkers = {"bad": Talker("rude"), "good": Talker("kind")}
    assert (
        await run(tmp_path, talkers, failures=[None, FidelityError("It strays.")])
    ).best == "good"
    async with scripted_platform(tmp_path) as platform:
        assert (await platform.db.read(lambda s: find(s, "bad_v2"))).spec["quantization"] == "bf16"


async def test_a_poor_judge_is_refused_first_and_the_replies_are_still_given(tmp_path):
    talkers, watcher = {"one": Talker("Aye."), "two": Talker("")}, Watcher()
    result = await run(tmp_path, talkers, JudgeService(insight=0), watcher, limit=4)
    refusal = next(n for n, said in enumerate(watcher.heard) if "has an AUC of 0.50" in said)
    assert refusal < watcher.heard.index("one_v1")
    assert (result.exit_code, result.best, result.judge) == (4, None, None)
    assert [(each.rating, each.empty) for each in result.ranking] == [(None, 0), (None, 1)]
    assert "  one: Aye." in _describe(result)
    assert "two is plainly broken. 8 of its 8 trial replies" in _describe(result)


async def test_replies_are_not_reused_once_a_name_may_mean_other_weights(tmp_path):
    remote = {"remote": {"url": "http://127.0.0.1:9/v1"}}
    for commit, expected in ((None, [4, 4]), ("ab12" * 10, [0, 4]), ("cd34" * 10, [4, 4])):
        talkers = {"hub": Talker("a"), "served": Talker("b")}
        await run(tmp_path, talkers, limit=4, commit=commit, fields={"served": remote})
        assert [len(asked(each)) for each in talkers.values()] == expected


def test_one_of_two_equal_models_is_named_about_once_in_twenty():
    wins = np.random.default_rng(0).integers(2, size=(400, 64))
    named = [chance_of_best(np.stack([each, 1 - each], 1)).max() >= CLEAR_CHANCE for each in wins]
    assert 0.02 < np.mean(named) < 0.08


def test_model_files_are_compared_under_their_own_recipes(tmp_path):
    (tmp_path / "a.yaml").write_text("model_repo: org/a\ngeneration_params: {best_of: 4}")
    (tmp_path / "b.yaml").write_text("- model_repo: org/b\n- {model_repo: org/b, model_name: B}")
    files = [str(tmp_path / "a.yaml"), str(tmp_path / "b.yaml")]
    named = _submissions([*files, "org/b"], {"generation_params": {"temperature": 0.5}})
    assert {name: each.generation_params.best_of for name, each in named.items()} == {
        files[0]: 4,
        "org/b": 1,
        "B": 1,
        "org/b (4)": 1,
    }
    assert {(each.arena, each.generation_params.temperature) for each in named.values()} == {
        (None, 0.5)
    }
    with pytest.raises(typer.BadParameter, match="not 1"):
        _submissions(files[:1], {})


def test_a_trainers_folder_is_its_checkpoints_but_a_baseline_is_one_model(tmp_path):
    for name in ("checkpoint-1000", "checkpoint-500", "checkpoint-1500", "logs"):
        (tmp_path / name).mkdir()
    saves = [f"{tmp_path}/checkpoint-{step}" for step in (500, 1000)]  # the last is being written
    for step in (500, 1000):
        (tmp_path / f"checkpoint-{step}" / "adapter_config.json").touch()
    assert list(_submissions([f"{tmp_path}/"], {})) == saves
    (tmp_path / "config.json").touch()
    assert list(_submissions([str(tmp_path)], {})) == [*saves, str(tmp_path)]
    assert list(_submissions(["org/new"], {}, str(tmp_path))) == ["org/new", str(tmp_path)]


def test_a_key_goes_to_its_own_server_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDOCK_URL", "127.0.0.1:81")
    monkeypatch.setenv("PADDOCK_API_KEY", "ours")
    urls = ["http://127.0.0.1:81#production", "http://127.0.0.1:818/v1#org/model"]
    ours, other = (each.remote for each in _submissions(urls, {"quantization": "q4"}).values())
    assert (ours.url, ours.model) == ("http://127.0.0.1:81/v1", "production")
    assert (ours.api_key.get_secret_value(), other.api_key) == ("ours", None)
    (key := tmp_path / "key").write_text("theirs")
    named = _submissions(["org/new"], {}, urls[1], key)
    assert named[urls[1]].remote.api_key.get_secret_value() == "theirs"
    with pytest.raises(typer.BadParameter, match="one server"):
        _submissions(urls, {}, None, key)


def test_a_time_needs_its_units():
    assert list(map(_seconds, ["2h", "1h 30m", "1.5 Hours", "90s"])) == [7200, 5400, 5400, 90]
    with pytest.raises(typer.BadParameter):
        _seconds("120")
