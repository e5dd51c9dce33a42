"""The arena on each database, on two servers at once, and through a crash."""

import pytest

from paddock import Client
from tests.support.scripted_arena import scripted_arena
from tests.support.scripted_front import wait_until
from tests.support.server import running_server

ODD_TEXT = "NUL \0, quote ', emoji 🐎"


def test_each_database_keeps_any_text_and_gives_the_same_reports(database_url):
    with scripted_arena("a", database_url=database_url) as arena:
        arena.enter("b", f"rude {ODD_TEXT}")
        shown = arena.admin.battle(ODD_TEXT)
        arena.admin.vote(shown.battle_id, "left" if shown.left == "I am a" else "right")
        arena.admin.give_feedback("b_v1", False, ODD_TEXT)
        arena.admin.evaluate("a_v1", tasks=["battles"], battles=3)
        arena.admin.wait("a_v1", background=True)

        [battle] = arena.admin.battles()
        assert battle.conversation.chat_history[0].message == ODD_TEXT
        assert f"rude {ODD_TEXT}" in (battle.left_reply, battle.right_reply)
        assert arena.admin.feedback("b_v1").feedback[0].comment == ODD_TEXT
        report = arena.board(source="judge").judge
        assert (report.battles, report.longer_wins, report.agreement) == (4, 0, 1)


@pytest.mark.slow
def test_two_servers_share_battles_and_a_leaderboard(postgres):
    url = postgres.new_url()
    with scripted_arena("a", "b", database_url=url) as one, scripted_arena(database_url=url) as two:
        for _ in range(5):
            id = one.admin.battle("Hi").battle_id
            two.admin.vote(id, "left")
            one.admin.vote(id, "left")
            one.vote_for("a")
        wait_until(lambda: two.admin.leaderboard().num_votes == 10)
        # Each server sums the votes in the order that it learned of them.
        expected = [pytest.approx(row.model_dump()) for row in two.board().rows]
        assert [row.model_dump() for row in one.board().rows] == expected


@pytest.mark.slow
def test_a_vote_and_an_open_battle_survive_a_kill(tiny_artifact, tmp_path):
    flags = ("--no-evaluate", "--stress-requests", 0, "--threads", 1)
    with running_server(None, *flags, home=tmp_path) as server, Client(server.url) as client:
        for name in ("one", "two"):
            params = {"best_of": 2, "max_output_tokens": 8}
            client.wait(
                client.submit(str(tiny_artifact), model_name=name, generation_params=params)
            )
        voted, still_open = client.battle("Hi"), client.battle("Hi")
        winner = client.vote(voted.battle_id, "left").left_model
        server.process.kill()

    with running_server(None, *flags, home=tmp_path) as server, Client(server.url) as client:
        client.vote(voted.battle_id, "left")
        client.vote(still_open.battle_id, "tie")
        wait_until(lambda: client.leaderboard().num_votes == 2)
        best = client.leaderboard().rows[0]
        assert (best.submission_id, best.num_wins) == (winner, 1.5)
