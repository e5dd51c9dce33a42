"""The battle, the chat and the decision pages, in a real browser against scripted models."""

import re

import pytest

from paddock.errors import BusyError
from paddock.spec.character import Dropped
from paddock.spec.events import Started
from tests.pages.driving import (
    HTML,
    button,
    expect,
    follow,
    hold_one_request,
    lose_one_answer,
    new_key,
    said,
    say,
    tab_to,
)
from tests.support.scripted_arena import scripted_arena
from tests.support.scripted_front import HANG, KEY, saying

pytestmark = pytest.mark.programs

SOLO = "org-solo_v1"  # it plays the front's own script, and stays out of battles
CHAT = f"/ui/chat?model={SOLO}"


@pytest.fixture(scope="module")
def shared_arena():
    with scripted_arena() as arena:
        recipe = {"generation_params": {"best_of": 1}, "arena": None}
        arena.front.call(
            arena.front.platform.lifecycle.deployment(
                arena.admin.submit("org/solo", model_name="Solo", **recipe)
            )
        )
        arena.enter("a", HTML, model_name="Ann")
        arena.enter("b", HTML, model_name=HTML)
        yield arena


@pytest.fixture
def arena(shared_arena):
    shared_arena.front.service.script = saying("Hi", " there")
    return shared_arena


@pytest.fixture
def page(arena, visit):
    with visit(arena.front.url, KEY) as page:
        yield page


def votes(arena):
    return len(list(arena.admin.battles()))


def turns_sent(arena):
    conversation = arena.front.service.requests[-1].prompt.conversation
    return [(conversation.is_user(each), each.message) for each in conversation.chat_history]


def test_html_in_a_reply_or_a_name_shows_as_text_and_the_reveal_has_names(page):
    page.goto("/ui/battle?blank=1")
    page.get_by_label("Character", exact=True).fill(HTML)
    say(page, HTML)
    expect(page.locator("#duel .reply")).to_have_text([HTML, HTML])
    button(page, "Tie").click()
    expect(said(page)).to_have_text([HTML, HTML])
    assert set(page.locator(".verdict a").all_text_contents()) == {"Ann", HTML}
    assert page.locator("main img, main script").count() == 0

    page.goto("/ui/chat?model=b_v1")
    say(page, "Hi")
    button(page, "Good reply").click()
    page.get_by_label("Comment").fill(HTML)
    page.keyboard.press("Enter")
    expect(page.get_by_text("Your comment is saved")).to_be_visible()
    page.reload()
    expect(said(page)).to_have_text(["Hi", HTML])
    assert page.locator("main img, main script").count() == 0
    page.goto("/ui/models/b_v1")
    expect(page.locator("#opinions .prose")).to_have_text([HTML, HTML])


@pytest.mark.parametrize("field", ["Memory", "Your message"])
def test_replies_that_come_while_someone_types_take_no_focus_and_no_vote(arena, page, field):
    before = votes(arena)
    page.goto("/ui/battle?blank=1")
    release = hold_one_request(page, "**/arena/battles")
    say(page, "Hello")
    if field == "Memory":  # otherwise they just go on typing
        page.get_by_label(field).click()
    page.keyboard.type("She is ")
    release()
    expect(button(page, "Tie")).to_be_enabled()
    page.keyboard.type("34.")
    expect(page.get_by_label(field)).to_have_value("She is 34.")
    assert votes(arena) == before


def test_a_failure_takes_no_focus_either(arena, page):
    arena.front.service.script = [BusyError("The queue is full.")]
    page.goto(CHAT)
    release = hold_one_request(page, "**/chat")
    say(page, "Hello")
    page.get_by_label("Memory").click()
    release()
    expect(page.get_by_label("Your message")).to_have_value("Hello")
    expect(page.get_by_label("Memory")).to_be_focused()


def test_a_battle_outlasts_a_reload_and_another_page(arena, page):
    page.goto("/ui/battle")
    page.get_by_label("Character", exact=True).fill("Mara")
    memory, starter = page.get_by_label("Memory").input_value(), said(page).all_text_contents()
    hold_one_request(page, "**/arena/battles")
    say(page, "one")
    expect(page.locator("#duel")).to_be_visible()
    page.reload()
    expect(page.get_by_label("Your message")).to_have_value("one")

    page.get_by_label("Your message").press("Enter")
    expect(button(page, "Tie")).to_be_enabled()
    page.reload()
    button(page, "Tie").click()
    page.locator(".verdict a").first.click()
    page.wait_for_url("/ui/models/*")
    page.go_back()
    expect(said(page)).to_have_text([*starter, "one", HTML])
    expect(page.locator(".verdict")).to_contain_text("tied with")
    expect(page.get_by_label("Character", exact=True)).to_have_value("Mara")
    expect(page.get_by_label("Memory")).to_have_value(memory)

    button(page, "Start blank").click()
    page.wait_for_url("**blank=1")
    expect(page.get_by_label("Memory")).to_have_value("")
    page.get_by_label("Memory").fill("A keeper.")
    page.reload()
    expect(page.locator("#transcript")).to_have_attribute("data-empty", "A keeper.")
    expect(said(page)).to_have_count(0)


def test_skip_gives_the_message_back_and_clears_the_error(page):
    page.goto("/ui/battle?blank=1")
    page.route("**/vote", lambda route: route.abort())
    say(page, "one")
    button(page, "Tie").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    button(page, "Skip").click()
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_label("Your message")).to_have_value("one")


def test_chat_stops_rates_what_was_stopped_and_gives_a_failed_message_back(arena, page):
    page.goto(CHAT)
    arena.front.service.script = [*saying("Hello")[:2], HANG]
    page.get_by_label("You", exact=True).fill("bot")
    say(page, "one")
    expect(said(page)).to_have_text(["one", "Hello"])
    button(page, "Stop").click()
    button(page, "Bad reply").click()
    expect(button(page, "Bad reply")).to_have_attribute("aria-pressed", "true")
    latest = arena.admin.feedback(SOLO).feedback[0]
    assert (latest.reply, latest.thumbs_up) == ("Hello", False)
    assert latest.reply_id.endswith(SOLO)

    arena.front.service.script = [BusyError("The queue is full.")]
    say(page, "two")
    expect(page.get_by_role("alert")).to_have_text("The queue is full.")
    expect(page.get_by_label("Your message")).to_have_value("two")
    expect(said(page)).to_have_count(2)
    assert turns_sent(arena) == [(True, "one"), (False, "Hello"), (True, "two")]


def test_a_thumb_or_a_comment_that_is_sent_again_counts_once(arena, page):
    page.goto("/ui/chat?model=a_v1")
    say(page, "Hello")
    for action, thing in (
        (button(page, "Good reply"), "rating"),
        (button(page, "Save comment"), "comment"),
    ):
        if thing == "comment":
            page.get_by_label("Comment").fill("Fine")
        lose_one_answer(page, "**/feedback/*")
        action.click()
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        action.click()
        expect(page.get_by_text(f"Your {thing} is saved")).to_be_visible()
    summary = arena.admin.feedback("a_v1")
    assert (summary.thumbs_up, [each.comment for each in summary.feedback]) == (1, ["Fine"])


def test_a_blend_has_its_name_and_its_owner_reads_its_feedback(arena, visit):
    owner = arena.client("olga", "developer")
    blend = owner.submit_blend([SOLO, "b_v1"], model_name="Mix", arena=None)
    with visit(arena.front.url, new_key(arena, "olga", "developer").key) as page:
        page.goto("/ui/chat")
        page.get_by_role("combobox", name="Model").select_option(label=f"Mix ({blend})")
        say(page, "Hello")
        expect(page.get_by_text(f"Mix ({blend}), answered by")).to_be_visible()
        button(page, "Bad reply").click()
        page.get_by_label("Comment").fill("Too dull")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Your comment is saved")).to_be_visible()
        page.goto(f"/ui/models/{blend}")
        expect(page.get_by_role("region", name="Feedback")).to_contain_text("Too dull")
    [entry] = owner.feedback(blend).feedback
    assert arena.admin.feedback(entry.submission_id).feedback[0] == entry


def test_the_chat_and_its_model_outlast_a_reload_and_other_pages(page):
    page.goto("/ui/chat")
    picker = page.get_by_role("combobox", name="Model")
    picker.select_option(SOLO)
    page.get_by_label("Memory").fill("A sailor")
    say(page, "one")
    button(page, "Good reply").click()
    page.get_by_label("Comment").fill("Unsent")
    page.reload()
    expect(picker).to_have_value(SOLO)
    follow(page, "Decide")
    page.get_by_label("Question").fill("Mine?")
    expect(picker).to_have_value(SOLO)
    follow(page, "Leaderboard")
    follow(page, "Playground")
    expect(said(page)).to_have_text(["one", "Hi there"])
    expect(picker).to_have_value(SOLO)
    expect(page.locator(".message.bot")).to_contain_text(f"Solo ({SOLO})")
    expect(page.get_by_label("Memory")).to_have_value("A sailor")
    expect(page.get_by_label("Comment")).to_have_value("Unsent")
    follow(page, "Decide")
    expect(page.get_by_label("Question")).to_have_value("Mine?")

    button(page, "Sign out").click()
    page.wait_for_url("**/sign-in*")
    assert page.evaluate("sessionStorage.length") == 0


def test_no_model_stands_in_for_one_that_has_gone(arena, page):
    arena.enter("gone", arena=None)
    page.goto("/ui/chat?model=gone_v1")
    arena.admin.deactivate("gone_v1")
    page.reload()
    expect(page.locator("#absence")).to_have_text(
        "gone_v1 is inactive, not deployed. Choose another model."
    )
    expect(page.get_by_role("navigation", name="Main")).to_be_visible()
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_have_text("Choose a model first.")
    expect(page.get_by_label("Your message")).to_have_value("Hello")


def test_a_cut_conversation_shows_without_unfolding_anything(arena, page):
    cut = Started(prompt_tokens=5, dropped=Dropped(history_tokens=40))
    arena.front.service.script = [cut, *saying("Hi")[1:]]
    page.goto(CHAT)
    say(page, "Hello")
    expect(page.get_by_text("no room for 40 tokens of the chat")).to_be_visible()


def test_a_decision_and_then_a_failed_one(arena, page):
    page.goto(f"/ui/decide?model={SOLO}")
    page.get_by_label("Options one on each line").fill(f"no\n\n{HTML}\n")
    button(page, "Decide").click()
    expect(page.locator(".answer")).to_have_text(["no33.3%", f"{HTML}66.7%"])
    expect(page.locator("#answers")).to_contain_text(f"Solo ({SOLO})")
    arena.front.service.script = [BusyError("The queue is full.")]
    button(page, "Decide").click()
    expect(page.get_by_role("alert")).to_have_text("The queue is full.")
    expect(page.locator("#answers")).to_be_empty()


def test_a_client_battles_chats_and_decides_by_keyboard_and_every_link_opens(arena, visit):
    def press(target, key="Tab"):
        tab_to(page, target, key)
        page.keyboard.press("Enter")

    with visit(arena.front.url, new_key(arena, "app", "client").key) as page:
        press(page.get_by_role("link", name="Battle", exact=True))
        page.wait_for_url("/ui/battle")
        expect(page.get_by_label("Your message")).to_be_focused()
        page.keyboard.press("Enter")
        expect(button(page, "Tie")).to_be_enabled()
        page.keyboard.press("1")
        press(page.locator(".verdict a").first, "Shift+Tab")
        page.wait_for_url(re.compile(r"/ui/chat\?model=[ab]_v1"))
        expect(page.get_by_label("Your message")).to_be_focused()
        page.keyboard.type("Hello\n")
        expect(page.locator(".message details")).to_be_visible()
        press(page.locator(".message summary"), "Shift+Tab")
        expect(page.get_by_label("What the model read")).to_be_visible()
        press(page.get_by_role("link", name="Decide"), "Shift+Tab")
        page.wait_for_url("**/decide*")
        press(button(page, "Decide"))
        expect(page.locator(".answer")).to_have_count(3)

        arena.board()
        for path in ("", "/battle", "/chat", "/decide", "/models"):
            page.goto(f"/ui{path}")
            for link in page.locator("a").evaluate_all(
                "all => all.map((a) => a.getAttribute('href') && a.href)"
            ):
                assert link, path
                assert page.request.get(link).ok or link.endswith("/models#main"), link


def test_a_canary_shows_on_its_models_page_and_counts_a_thumb_once(arena, page):
    for name in ("steady", "bold"):
        arena.enter(name, arena=None)
    arena.admin.promote("live", "steady_v1")
    arena.admin.promote("live", "bold_v1", share=50)
    reply = arena.admin.character_chat({"memory": "A sailor"}, model="bold_v1")
    for comment in ("", "Fine", "Fine"):
        arena.admin.give_feedback("live", True, comment, reply_id=reply.id)
    page.goto("/ui/models/bold_v1")
    expect(page.get_by_role("row", name="Thumbs up").get_by_role("cell")).to_have_text(["0", "1"])
