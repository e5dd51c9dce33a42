"""Battles, votes, feedback and the leaderboard, over HTTP."""

import csv
import json
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from paddock.arena import battles, queries, refits
from paddock.errors import (
    ConflictError,
    ForbiddenError,
    InvalidRequestError,
    RateLimitError,
    RouteNotFoundError,
    UnavailableError,
)
from paddock.spec.arena import FeedbackRequest
from paddock.spec.keys import OPERATOR, Caller
from tests.support.scripted_arena import enter, scripted_arena
from tests.support.scripted_front import wait_until


@pytest.fixture
def arena():
    with scripted_arena("a", "b") as arena:
        yield arena


def test_a_battle_is_blind_until_its_vote_and_uses_each_models_own_parameters():
    with scripted_arena() as arena:
        one = arena.enter("one", " Yes.", generation_params={"best_of": 1, "temperature": 0.3})
        two = arena.enter("two", "No.\n", generation_params={"best_of": 1, "max_output_tokens": 9})
        body = {"chat_history": [{"sender": "user", "message": "Hi"}], "user_id": "ann"}
        lefts = Counter()
        for _ in range(30):
            response = arena.front.http.post("/arena/battles", json=body)
            assert "_v1" not in response.text + str(response.headers)
            shown = response.json()
            result = arena.admin.vote(shown["battle_id"], "tie", user_id="ann")
            names = {shown["left"]: result.left_model, shown["right"]: result.right_model}
            assert names == {"Yes.": "one_v1", "No.": "two_v1"}
            lefts[result.left_model] += 1
        assert len(lefts) == 2
        assert (one.requests[0].sampling.temperature, two.requests[0].max_tokens) == (0.3, 9)


def test_a_vote_counts_once_however_it_is_repeated(arena):
    id = arena.admin.battle("Hi").battle_id

    def vote(winner):
        return winner, arena.front.http.post(f"/arena/battles/{id}/vote", json={"winner": winner})

    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(vote, ["left", "right"] * 8))
    [counted] = arena.admin.battles()
    assert {(winner == counted.winner, each.status_code) for winner, each in answers} == {
        (True, 200),
        (False, 409),
    }
    assert arena.board().num_votes == 1


def test_only_the_voter_that_a_battle_was_made_for_may_vote(arena):
    app, other = arena.client("app", "client"), arena.client("other", "client")
    id = app.battle("Hi", user_id="ann@example.com").battle_id
    with pytest.raises(RouteNotFoundError):
        other.vote(id, "left", user_id="ann@example.com")
    with pytest.raises(ForbiddenError, match="another `user_id`"):
        app.vote(id, "left", user_id="bob")
    with pytest.raises(InvalidRequestError, match="winner"):
        app.vote(id, "both")
    app.vote(id, "left")
    assert "ann" not in next(arena.admin.battles()).voter


def test_each_voter_has_a_rate_limit_of_their_own():
    with scripted_arena("a", "b", votes_per_minute=2) as arena:
        client = arena.admin
        ids = [client.battle("Hi", user_id="ann").battle_id for _ in range(4)]
        with pytest.raises(RateLimitError, match="4 battles a minute"):
            client.battle("Hi", user_id="ann")
        client.vote(ids[0], "left")
        client.vote(ids[1], "left")
        refused = arena.front.http.post(f"/arena/battles/{ids[2]}/vote", json={"winner": "tie"})
        assert (refused.status_code, int(refused.headers["retry-after"]) > 1) == (429, True)
        client.vote(client.battle("Hi", user_id="bob").battle_id, "tie")
        assert arena.board().num_votes == 3


def test_a_battle_with_no_vote_is_deleted_in_time_and_one_with_a_vote_is_not(arena, monkeypatch):
    arena.vote_for("a")
    monkeypatch.setattr(battles, "OPEN_SECONDS", -1)
    forgotten = arena.admin.battle("Hi")
    arena.front.call(arena.front.platform.reconciler.chores["expiry"]())
    with pytest.raises(RouteNotFoundError, match="lasts a day"):
        arena.admin.vote(forgotten.battle_id, "left")
    assert len(list(arena.admin.battles())) == 1


def test_a_battle_may_name_an_arena_or_a_pair(arena):
    arena.enter("c")
    arena.enter("outside", arena=None)
    arena.enter("x", arena="poems")
    with pytest.raises(ConflictError, match="two different submissions deployed in the arena"):
        arena.admin.battle("Hi", arena="poems")
    arena.enter("y", arena="poems")

    def replies(**which):
        shown = [arena.admin.battle("Hi", **which) for _ in range(12)]
        return {text[5:] for each in shown for text in (each.left, each.right)}

    assert replies() <= {"a", "b", "c"}
    assert replies(arena="poems") == replies(pair=("x", "y_v1")) == {"x", "y"}
    assert replies(pair=("a_v1", "c_v1")) == {"a", "c"}
    for pair in (("a", "x"), ("a", "outside"), ("a", "a_v1")):
        with pytest.raises(ConflictError):
            arena.admin.battle("Hi", pair=pair)
    arena.vote_for("x", arena="poems")
    assert (arena.board().num_votes, arena.board(arena="poems").num_votes) == (0, 1)
    with pytest.raises(RouteNotFoundError, match="There are: default, poems"):
        arena.admin.leaderboard("poem")


def test_a_model_that_fails_is_played_round(arena):
    broken = arena.enter("broken", UnavailableError("It crashed."))
    while not broken.requests:
        shown = arena.admin.battle("Hi")
        assert {shown.left, shown.right} == {"I am a", "I am b"}
    with pytest.raises(UnavailableError, match="It crashed"):
        arena.admin.battle("Hi", pair=("a", "broken"))


def test_votes_reach_the_leaderboard_and_the_records_by_themselves():
    rules = ("num_battles>=5", "max_output_tokens==64")
    with scripted_arena("a", "b", eligibility=rules) as arena:
        arena.enter("long", generation_params={"best_of": 1, "max_output_tokens": 80})
        arena.enter("new")
        assert arena.admin.submission("b_v1").celo_rating is None
        arena.vote_for("b", 6, pair=("a", "b"))
        arena.vote_for("a", 2, pair=("a", "b"))
        arena.vote_for("long", 5, pair=("b", "long"))
        wait_until(lambda: arena.admin.leaderboard().num_votes == 13)
        rows = arena.admin.leaderboard().rows
        assert [(r.rank, r.submission_id, r.provisional, r.ineligible_reason) for r in rows] == [
            (1, "b_v1", None, None),
            (2, "a_v1", None, None),
            (None, "long_v1", "unbeaten", "max_output_tokens!=64"),
            (None, "new_v1", None, "num_battles<5"),
        ]
        record = arena.admin.submission("a_v1")
        assert (record.num_battles, record.num_wins, record.win_ratio) == (8, 2, 0.25)
        assert record.celo_ci_low < record.celo_rating == rows[1].celo_rating < record.celo_ci_high
        assert "unbeaten, max_output_tokens!=64" in arena.command("leaderboard").output
        assert arena.board(source="judge").num_votes == 0


def test_voting_and_reading_go_on_during_a_refit(arena, monkeypatch):
    fitting, go_on, fit = threading.Event(), threading.Event(), refits.fit

    def stalled(*given, **options):
        fitting.set()
        go_on.wait(60)
        return fit(*given, **options)

    monkeypatch.setattr(refits, "fit", stalled)
    arena.vote_for("a")
    assert fitting.wait(60)
    arena.vote_for("a", 3)
    assert arena.admin.leaderboard().num_votes == 0
    go_on.set()
    assert arena.board().num_votes == 4


def test_feedback_is_counted_for_all_and_read_by_the_owner(arena):
    arena.enter("mine", caller=Caller(user="dev"), model_repo="org/mine")
    app, id = arena.client("app", "client"), "org-mine_v1"
    app.give_feedback(id, True)
    app.give_feedback(id, False, "Too\0 <b>long</b>", reply="Blah", user_id="ann")
    summary = arena.client("dev", "developer").feedback(id)
    assert (summary.thumbs_up, summary.thumbs_down) == (1, 1)
    assert [each.comment for each in summary.feedback] == ["Too\0 <b>long</b>", ""]
    assert app.feedback(id) == summary.model_copy(update={"feedback": ()})
    assert {r.submission_id: r.thumbs_up for r in arena.board().rows if r.thumbs_up} == {id: 1}


@pytest.mark.anyio
async def test_comments_are_found_among_thumbs_on_each_database(platform):
    await enter(platform, "liked", "Hi")
    for comment in ("", 'A NUL \0 and "comment": ""'):
        request = FeedbackRequest(thumbs_up=True, comment=comment, reply=comment or "Hi")
        await platform.feedback.add("liked_v1", request, OPERATOR)
    summary = await platform.feedback.summary("liked_v1", OPERATOR, only="comments")
    assert (summary.thumbs_up, summary.total, summary.feedback[0].comment) == (2, 1, comment)


def test_an_export_is_safe_in_a_spreadsheet_and_can_be_rated_or_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr(queries, "PAGE_SIZE", 2)
    with scripted_arena("a") as arena:
        arena.enter("b", '=cmd("é")\n,two')
        arena.vote_for("a", 3)
        arena.vote_for("nobody", 2)
        table, pairs = tmp_path / "votes.csv", tmp_path / "pairs.jsonl"
        assert "Wrote 5 battles" in arena.command("export", "--out", table).output
        assert "Wrote 3 pairs" in arena.command("export", "--out", pairs).output
        assert arena.command("export").stdout == table.read_text(encoding="utf-8-sig")
        with table.open(encoding="utf-8-sig", newline="") as file:
            row = next(csv.DictReader(file))
        assert {row["left_reply"], row["right_reply"]} == {"I am a", '\'=cmd("é")\n,two'}
        pair = json.loads(pairs.read_text().splitlines()[0])
        assert pair["prompt"] == [{"role": "user", "content": "Hello"}]
        assert (pair["chosen"][0]["content"], pair["rejected_model"]) == ("I am a", "b_v1")

        rated = json.loads(arena.command("rate", table, "--json").stdout)
        gap = rated[0]["rating"] - rated[1]["rating"]
        a, b = arena.board().rows
        assert gap == pytest.approx(a.celo_rating - b.celo_rating)
        assert arena.command("rate", table, "--control-length").exit_code == 0
        assert list(arena.client("stranger", "developer").battles()) == []
        with pytest.raises(ForbiddenError):
            list(arena.client("app", "client").battles())


def test_a_person_votes_in_the_terminal(tmp_path):
    (tmp_path / "own.txt").write_text("One?\nTwo?\nThree?\n")
    with scripted_arena("a", "b", "c") as arena:
        own = ("--conversations", tmp_path / "own.txt")
        result = arena.command("battle", "a", "b", *own, typed="B\nwhat\n\nskip\nt\n")
        assert "You cast 2 votes" in result.stderr
        first, second = arena.admin.battles()
        assert (first.winner, second.winner) == ("right", "tie")
        before, _, after = result.stdout.partition("Better:")
        assert f"Reply B\n  {first.right_reply}" in before
        assert "_v1" not in before
        assert f"B was {first.right}." in after
        assert "I am c" not in result.stdout

        assert "You cast 1 vote." in arena.command("battle", typed="Hi\na\nUnvoted\n").stderr
        assert list(arena.admin.battles())[-1].conversation.chat_history[0].message == "Hi"


def test_an_export_writes_through_a_link_and_into_a_pipe(arena, tmp_path):
    arena.vote_for("a")
    (link := tmp_path / "link").symlink_to(file := tmp_path / "file")
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        for out in (link, pipe):
            arena.command("export", "--out", out)
        assert (link.is_symlink(), pipe.is_fifo()) == (True, True)
        assert reader.read() == file.read_text() == arena.command("export").stdout


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_an_export_keeps_the_permissions_of_the_file_that_it_replaces(arena, tmp_path, mode):
    arena.vote_for("a")
    (folder := tmp_path / "exports").mkdir()
    (out := folder / "pairs.jsonl").touch()
    out.chmod(mode)
    (neighbour := folder / "pairs.jsonl.partial").write_text("Someone's own.")
    arena.command("export", "--out", out)
    assert "chosen" in json.loads(out.read_text())
    assert out.stat().st_mode & 0o777 == mode
    assert set(folder.iterdir()) == {out, neighbour}
    assert neighbour.read_text() == "Someone's own."
