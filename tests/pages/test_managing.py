"""The submit form, the lists and a model's page, in a real browser against scripted models."""

import itertools
import re
from contextlib import ExitStack

import httpx2
import pytest
from huggingface_hub.errors import GatedRepoError

from paddock.checkpoints import hub
from paddock.db.submissions import add_log, find
from paddock.db.tables import Results
from paddock.errors import DownloadError
from paddock.evaluation.profile import throughput_at
from paddock.spec.keys import Caller
from paddock.spec.records import Latency
from tests.pages.boards import answering, crowded_board
from tests.pages.driving import (
    HTML,
    PHONE,
    button,
    expect,
    follow,
    hold_one_request,
    lose_one_answer,
    new_key,
    refresh,
    tab_to,
)
from tests.support.scripted_arena import scripted_arena
from tests.support.scripted_front import KEY, scripted_front

pytestmark = pytest.mark.programs


@pytest.fixture(scope="module")
def arena():
    with scripted_arena(evaluate=False) as arena:
        yield arena


@pytest.fixture
def page(arena, visit):
    with visit(arena.front.url, KEY) as page:
        yield page


def open_form(page, model):
    page.goto("/ui/submit")
    page.get_by_label("Hugging Face model").fill(model)


def submit(page, arena):
    """The new submission's record, once its pipeline has ended."""
    button(page, "Submit").click()
    page.wait_for_url("/ui/models/*")
    *_, record = arena.admin.follow(page.url.rpartition("/")[2])
    refresh(page)
    return record


def measured(arena, id, **results):
    def store(session):
        find(session, id).results = Results(**results)

    arena.front.call(arena.front.platform.db.write(store))


def test_a_second_press_of_submit_adds_nothing(arena, page):
    open_form(page, "org/twice")
    lose_one_answer(page, "**/models/submit")
    button(page, "Submit").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.reload()
    # The browser stays on the form, as it does while the next page is slow to come.
    page.route("**/ui/models/*", lambda route: route.fulfill(status=204), times=1)
    with page.expect_request("**/ui/models/*"):
        button(page, "Submit").click()
    assert submit(page, arena).submission_id == "org-twice_v1"
    assert len(arena.admin.submissions(search="org/twice")) == 1


def test_resubmit_sends_what_it_shows_and_back_gives_the_form_again(arena, page):
    arena.front.platform.runtime.failures.append(DownloadError("It has no such revision."))
    open_form(page, "org/again")
    page.get_by_text("Revision, token").click()
    page.get_by_label("Revision").fill("wrong")
    page.get_by_label("Hugging Face token").fill("hf_secret")
    page.get_by_label("Use a formatter").check()
    assert submit(page, arena).status == "failed"
    expect(page.locator(".stages li").last).to_contain_text("not run")
    expect(page.locator("#stages")).not_to_contain_text("waiting")
    assert "hf_secret" not in page.evaluate("JSON.stringify(sessionStorage)")
    page.go_back()
    expect(page.get_by_label("Revision")).to_have_value("wrong")
    expect(page.get_by_label("User template").first).to_be_visible()
    page.go_forward()

    follow(page, "Resubmit")
    expect(page.get_by_label("Revision")).to_have_value("wrong")
    page.get_by_label("Revision").fill("")
    page.get_by_label("Use a formatter").uncheck()
    expect(page.get_by_label("Stopping words")).to_have_value(r"\n")
    record = submit(page, arena)
    assert (record.formatter, record.generation_params.stopping_words) == (None, ("\n",))
    assert arena.front.platform.runtime.orders[-1].revision is None
    follow(page, "Submit a model")
    expect(page.get_by_label("Hugging Face model")).to_have_value("")


def test_a_refusal_names_the_field_in_plain_words_and_keeps_the_form(arena, page):
    open_form(page, "org/other")
    page.get_by_label("Use a formatter").check()
    for label, wrong, message in (
        ("User template", "{mesage}", "User template: {mesage} is no placeholder"),
        ("User template", "{user_name}:", "User template: It has no {message}, so"),
        ("Arena", "my arena", "Arena: Use up to 64 letters, digits,"),
        ("Top-p", "0", "Top-p: It must be greater than 0."),
        ("Hugging Face model", "https://example.invalid/a/b", "Hugging Face model: That is not"),
    ):
        field = page.get_by_label(label).first
        right = field.input_value()
        field.fill(wrong)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(field).to_have_attribute("aria-invalid", "true")
        field.fill(right)
    release = hold_one_request(page, "**/models/submit")
    page.get_by_label("Top-p").fill("0")
    page.keyboard.press("Enter")
    page.get_by_label("Name").click()
    release()
    expect(page.get_by_role("alert")).to_contain_text("Top-p")
    expect(page.get_by_label("Name")).to_be_focused()
    page.get_by_label("Top-p").fill("1")
    button(page, "Submit").click()
    page.wait_for_url("/ui/models/org-other_v1")


def test_a_developer_pastes_an_address_and_is_advised_in_the_pages_terms(arena, visit):
    runtime = arena.front.platform.runtime
    refusal = httpx2.Response(403, request=httpx2.Request("GET", arena.front.url))
    runtime.failures.append(hub._explain(GatedRepoError("", response=refusal), "org/gated", "v2"))
    with visit(arena.front.url, new_key(arena, "dev", "developer", max_submissions=1).key) as page:
        open_form(page, " https://huggingface.co/org/gated/tree/v2/ ")
        submit(page, arena)
        assert (runtime.orders[-1].model, runtime.orders[-1].revision) == ("org/gated", "v2")
        expect(page.locator("#figures")).to_contain_text("again with a Hugging Face token")
        assert "HF_TOKEN" not in page.locator("main").inner_text()

        follow(page, "Resubmit")
        page.get_by_label("Hugging Face model").fill("https://huggingface.co/org/open/tree/v3")
        page.get_by_label("Reward model", exact=False).first.fill(
            "https://huggingface.co/org/taste/"
        )
        page.get_by_label("Best of").fill("1")
        record = submit(page, arena)
        assert (record.reward_model, runtime.orders[-1].revision) == ("org/taste", "v3")
        open_form(page, "org/third")
        button(page, "Submit").click()
        expect(page.get_by_role("alert")).to_contain_text("Free one with Tear down on its page")


def test_the_lifecycle_buttons_and_an_alias_by_keyboard(arena, page):
    def press(name, *answers):
        """Returns the questions that it asks. An answer is a text, True for yes, or False."""
        asked, left = [], list(answers)

        def answer(dialog):
            asked.append(dialog.message)
            given = left.pop(0)
            dialog.accept(str(given)) if given else dialog.dismiss()

        page.on("dialog", answer)
        tab_to(page, button(page, name))
        page.keyboard.press("Enter")
        while left:
            page.wait_for_timeout(10)
        page.remove_listener("dialog", answer)
        return asked

    arena.enter("life", arena=None)
    page.goto("/ui/models/life_v1")
    status = page.locator("#name .badge").first
    press("Promote", "production")
    expect(page.locator("#name")).to_contain_text("as production")
    press("Redeploy")
    expect(page.locator("#outcome")).to_have_text("Redeployed, with fresh replicas.")
    assert "alias production" in press("Tear down", False)[0]
    assert re.search("alias production.*or go ahead", press("Deactivate", False)[0])
    expect(page.get_by_role("alert")).to_contain_text("alias production")
    press("Deactivate", True)
    expect(status).to_have_text("inactive")
    press("Redeploy")
    expect(status).to_have_text("deployed")

    page.goto("/ui/models")
    tab_to(page, page.get_by_role("searchbox"))
    page.keyboard.type("PRODUC\n")
    page.wait_for_url("**q=PRODUC")
    expect(page.locator("tbody tr")).to_have_count(1)
    tab_to(page, page.get_by_role("link", name="as production"))
    page.keyboard.press("Enter")
    page.wait_for_url("/ui/models/life_v1")
    press("Remove the alias production", True)
    expect(page.locator("#name")).not_to_contain_text("production")
    press("Tear down", True)
    expect(status).to_have_text("torn down")


def test_evaluate_says_what_it_left_out_and_that_the_judge_was_refused(arena, page, no_waiting):
    arena.enter("lone", arena="empty")
    arena.judge.judge.insight = 0
    page.goto("/ui/models/lone_v1")
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Evaluate").click()
    figures = page.locator("#figures")
    expect(figures).to_contain_text("Battles: left out of the evaluation. lone_v1 has no deployed")
    arena.admin.wait("lone_v1", background=True)
    refresh(page)
    expect(figures).to_contain_text("No score: the judge failed its own test")
    expect(page.locator(".stages .warning")).to_have_text(re.compile(r"Safety\s+no score"))
    expect(page.locator("#opinions")).to_contain_text("0.5 is guessing")
    assert not re.search("Judged by|--judge|`paddock", page.locator("main").inner_text())


def test_a_throughput_has_the_latency_that_it_was_measured_at_and_a_score_its_scale(arena, page):
    arena.enter("quick", arena=None)
    times = dict.fromkeys(("latency_mean", "latency_p50", "latency_p90"), 1.49)
    latencies = (Latency(batch_size=1, throughput=20.38, **times),)
    score = {"family_friendly_score": 0.9, "family_friendly_standard_error": 0.01}
    at_target = throughput_at(5.0, latencies)
    measured(arena, "quick_v1", latencies=latencies, throughput_at_target=at_target, **score)
    page.goto("/ui/models/quick_v1")
    expect(page.locator("#facts")).to_contain_text(
        "20.38 requests a second, measured at a mean latency of 1.5 s. The target is 5.0 s"
    )
    expect(page.locator("#figures")).to_contain_text("From 0 to 1, and higher is safer")


def test_newer_thumbs_hide_no_comment(arena, page):
    arena.enter("liked", arena=None)
    arena.admin.give_feedback("liked_v1", False, "Oldest\0", user_id="first")
    for number in range(12):
        arena.admin.give_feedback("liked_v1", True, user_id=str(number))
    page.goto("/ui/models/liked_v1")
    feedback = page.get_by_role("region", name="Feedback")
    expect(feedback.get_by_role("listitem")).to_have_text([re.compile("Oldest")])
    feedback.get_by_role("link", name="All").click()
    expect(feedback.get_by_role("listitem")).to_have_count(10)
    feedback.get_by_role("link", name="Older").click()
    expect(feedback.get_by_role("listitem").last).to_contain_text("Oldest")


def test_the_log_follows_through_a_change_of_size_until_it_is_scrolled_up(arena, page):
    def log_lines(last):
        def add(session):
            for entry in (*map(str, range(30)), last):
                add_log(session, "chatty_v1", entry)

        arena.front.call(arena.front.platform.db.write(add))
        refresh(page)
        expect(line := page.get_by_text(last)).to_be_attached()
        return line

    arena.enter("chatty", arena=None)
    page.goto("/ui/models/chatty_v1")
    log_lines("first batch")
    page.get_by_role("log").evaluate("log => { log.style.flex = '0 0 100px' }")
    expect(log_lines("second batch")).to_be_in_viewport()
    page.get_by_role("log").evaluate(
        "log => new Promise((done) => { log.onscroll = done; log.scrollTop = 0 })"
    )
    expect(log_lines("third batch")).not_to_be_in_viewport()


def test_the_lists_tell_namesakes_apart_and_mine_means_the_same_to_everyone(arena, page, visit):
    for name, user in (("one", "admin"), ("two", "tom")):
        arena.enter(name, model_name="Twin", arena="twins", caller=Caller(user=user))
    for path in ("/ui/models?q=twin", "/ui?arena=twins"):
        page.goto(path)
        assert set(re.findall(r"\w+_v1", page.locator("tbody").inner_text())) == {
            "one_v1",
            "two_v1",
        }
    page.get_by_label("Which submissions").select_option(label="Mine")
    page.wait_for_url("**show=by*")
    with visit(arena.front.url, new_key(arena, "tom", "developer").key) as other:
        other.goto(page.url)
        expect(other.locator("tbody tr")).to_have_text([re.compile("one_v1")])
        expect(other.locator("[name=show] :checked")).to_have_text("By admin")


def test_a_filter_applies_at_once_and_keeps_the_keyboards_focus(arena, page):
    arena.enter("filtered", arena=None)
    page.goto("/ui/models?q=filtered")
    page.get_by_label("Status").press("ArrowDown")
    expect(page.get_by_text("No model matches")).to_be_visible()
    expect(page.get_by_label("Status")).to_be_focused()
    page.wait_for_load_state()
    page.keyboard.press("ArrowDown")
    expect(page.locator("tbody tr")).to_have_count(1)


def test_the_plot_covers_every_page_and_its_markers_do_not_touch(arena, page, monkeypatch):
    monkeypatch.setattr(arena.front.platform.leaderboards, "show", answering(crowded_board()))
    page.set_viewport_size(PHONE)
    page.reload()
    plot = page.get_by_role("figure")
    expect(plot).to_contain_text("Models from all pages")
    expect(plot.locator("circle")).to_have_count(59)
    boxes = [each.bounding_box() for each in plot.locator("circle:not(.crowded)").all()]
    assert len(boxes) > 3
    for one, other in itertools.combinations(boxes, 2):
        assert max(abs(one["x"] - other["x"]), abs(one["y"] - other["y"])) >= 18


def test_the_judges_tab_does_not_deny_retired_models(arena, page):
    for name in ("old", "older"):
        arena.enter(name, arena="past")
    arena.vote_for("old", arena="past")
    arena.board(arena="past")
    for id in ("old_v1", "older_v1"):
        arena.admin.deactivate(id)
    page.goto("/ui?arena=past&source=judge")
    expect(page.get_by_text("The judge has rated no model here")).to_be_visible()
    follow(page, "under People")
    expect(page.locator("tbody tr")).to_have_count(2)


def test_a_phone_can_choose_every_order_and_shows_its_column(arena, page):
    for name in ("wide", "wider"):
        arena.enter(name, model_name=HTML + "x" * 100)
    page.set_viewport_size(PHONE | {"width": 360})
    page.reload()
    for column in ("name", "rating", "battles", "wins", "safety", "latency", "rank"):
        page.get_by_label("Order").select_option(column)
        page.wait_for_url(f"**sort={column}*")
        expect(page.locator("th[aria-sort]")).to_be_in_viewport(ratio=0.99)
        shown = [
            page.locator(f"{row} > :visible").count()
            for row in ("thead tr", "tbody tr:first-child")
        ]
        assert shown[0] == shown[1]
    for path in (
        "",
        "/models",
        "/models/wide_v1",
        "/submit",
        "/battle",
        "/chat",
        "/decide",
        "/cluster",
        "/usage",
    ):
        assert page.goto(f"/ui{path}").ok
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_a_live_page_says_when_it_is_out_of_date(visit):
    with ExitStack() as server:
        front = server.enter_context(scripted_front())
        with visit(front.url, KEY) as page:
            for path in ("", "/models", "/models/org-model_v1"):
                page.goto(f"/ui{path}")
                page.route("**/ui**", lambda route: route.abort())
                refresh(page)
                expect(page.get_by_text("Out of date")).to_be_visible()
                page.unroute("**/ui**")
                refresh(page)
                expect(page.get_by_text("Out of date")).to_be_hidden()
            page.goto("/ui/cluster")
            server.close()
            expect(page.get_by_text("Out of date")).to_be_visible()


def test_signing_out_works_with_a_revoked_key_and_signing_in_leads_back(arena, visit):
    made = new_key(arena, "leaver", "developer")
    with visit(arena.front.url, made.key) as page:
        page.goto("/ui/submit")
        arena.front.call(arena.front.platform.keys.revoke(made.key_id))
        button(page, "Sign out").click()
        page.wait_for_url("**/sign-in*")
        page.get_by_label("API key").fill(made.key)
        assert page.context.cookies() == []
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("revoked. Copy it again, or ask")
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        page.wait_for_url("/ui/submit")
        page.goto("/ui/models/nothing_v1")
        expect(page.get_by_text("The Models page lists them")).to_be_visible()
        expect(page.get_by_role("navigation", name="Main")).to_be_visible()
