"""The pages in a real browser, against a real server and real models."""

import re

import pytest

from paddock import Client
from tests.pages.driving import expect, follow, said, say
from tests.support.checkpoints import SMOL
from tests.support.scripted_front import KEY, http_client
from tests.support.server import WITH_ANY_JUDGE, running_server

pytestmark = pytest.mark.programs

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
HOUR_MS = 3_600_000
HTML = '<img src=x onerror="throw 1"><b>"&amp;'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--threads", 1, "--no-evaluate", "--kv-cache-mb", 16)
    with running_server(None, *flags, home=tmp_path_factory.mktemp("home"), api_key=KEY) as server:
        yield server


def test_submit_follow_the_log_vote_and_see_the_leaderboard_change(server, visit, tiny_checkpoint):
    with visit(server.url, KEY) as page, http_client(server.url, KEY) as http:
        expect(page.get_by_text("No model is deployed in this arena")).to_be_visible()
        follow(page, "Submit a model")
        page.get_by_label("Hugging Face model").fill(str(tiny_checkpoint))
        page.get_by_label("Name").fill(HTML)
        page.get_by_label("Best of").fill("2")
        page.get_by_label("Output tokens").fill("8")
        page.get_by_label("Use a formatter").check()
        page.get_by_label("Bot template").first.fill(r"{bot_name}\\ {message}\n")
        page.get_by_role("button", name="Submit").click()

        log = page.get_by_role("log")
        expect(log).to_contain_text("pending")
        assert "deployed:" not in log.text_content()
        page.evaluate("window.isSameDocument = true")
        expect(log).to_contain_text("deployed:")
        expect(page.get_by_role("figure").filter(has_text="Stress check")).to_be_visible()
        assert page.evaluate("window.isSameDocument")
        expect(page.get_by_role("heading", level=1)).to_have_text(HTML)
        first = page.url.rpartition("/")[2]
        record = http.get(f"/models/{first}").json()
        assert log.locator(".prose").all_text_contents() == [e["entry"] for e in record["logs"]]
        assert record["formatter"]["bot_template"] == "{bot_name}\\ {message}\n"

        follow(page, "Resubmit")
        page.get_by_label("Name").fill("Cooler")
        page.get_by_label("Temperature").fill("0.5")
        page.get_by_role("button", name="Submit").click()
        expect(log).to_contain_text("deployed:")
        second = http.get(page.url.replace("/ui", "")).json()
        assert second["formatter"] == record["formatter"]
        assert second["generation_params"] == record["generation_params"] | {"temperature": 0.5}

        follow(page, "Leaderboard")
        expect(page.get_by_text("Nobody has voted yet")).to_be_visible()
        follow(page, "Play the first battle")
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("button", name="B is better")).to_be_enabled()
        assert not re.search(f"{first}|{second['submission_id']}|Cooler", page.content())
        page.keyboard.press("2")
        winner = page.locator(".verdict a").first.get_attribute("href")

        follow(page, "Leaderboard")
        expect(page.locator("tbody tr").first).to_contain_text("unbeaten")
        expect(page.locator("tbody a").first).to_have_attribute("href", winner)
        expect(page.get_by_text("1 vote by people")).to_be_visible()
        expect(page.locator("tbody a")).to_have_count(2)  # the page may still be loading
        assert set(page.locator("tbody a").all_text_contents()) == {HTML, "Cooler"}

        follow(page, "Cluster")
        expect(page.locator("tbody tr").last.locator("td").last).to_have_text("0")  # its requests


@pytest.mark.verify
def test_a_real_reward_model_picks_and_a_real_judge_votes(visit, tmp_path):
    """The judge is the 135M model, which is trusted here although it would fail its check."""

    def wait_until_measured(stage):
        expect(page.locator(".stages .done", has_text=stage)).to_be_visible(timeout=HOUR_MS)

    flags = ("--no-evaluate", "--kv-cache-mb", 256, "--threads", 1, "--judge", SMOL)
    with (
        running_server(None, *flags, home=tmp_path, api_key=KEY, program=WITH_ANY_JUDGE) as server,
        visit(server.url, KEY) as page,
        Client(server.url, KEY) as client,
    ):
        page.goto("/ui/submit")
        page.get_by_label("Hugging Face model").fill(f"https://huggingface.co/{SMOL}/tree/main")
        page.get_by_label("Reward model").first.fill(f"https://huggingface.co/{SENTIMENT}")
        page.get_by_label("Reward label").fill("POSITIVE")
        page.get_by_label("Best of").fill("2")
        page.get_by_label("Input tokens").fill("128")
        page.get_by_label("Output tokens").fill("8")
        page.get_by_role("button", name="Submit").click()
        wait_until_measured("Stress check")
        id = page.url.rpartition("/")[2]

        follow(page, "Chat")
        say(page, "How was your day?")
        page.get_by_text("Best of 2").click()
        rewards = list(map(float, page.get_by_title("Its reward").all_text_contents()))
        assert rewards[0] >= rewards[1]
        assert said(page).last.text_content() == page.locator("details .prose").first.text_content()

        client.wait(client.resubmit(id, generation_params={"best_of": 1}))
        client.evaluate(id, tasks=["battles"], battles=4)  # the button would play 64
        page.goto(f"/ui/models/{id}")
        wait_until_measured("Battles")
        follow(page, "Leaderboard")
        follow(page, "Judge")
        expect(page.get_by_text("4 votes by a judge model")).to_be_visible()
        expect(page.locator("#summary")).to_contain_text(SMOL)
        expect(page.get_by_text("hold with the sides swapped")).to_be_visible()
