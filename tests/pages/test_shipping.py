"""A canary and the use of keys, in a real browser against scripted models."""

import csv

import pytest

from tests.pages.driving import HTML, PHONE, button, expect
from tests.support.scripted_arena import scripted_arena
from tests.support.scripted_front import CHAT, KEY

pytestmark = pytest.mark.programs


@pytest.fixture
def arena():
    with scripted_arena("old", "new") as arena:
        arena.admin.promote("live", "old_v1")
        arena.admin.promote("live", "new_v1", share=50, reason=HTML)
        for _ in range(20):
            arena.front.http.post("/v1/chat/completions", json=CHAT | {"model": "live"})
        yield arena


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_canary_shows_on_both_models_and_is_ended_on_its_alias(arena, visit):
    with visit(arena.front.url, KEY, viewport=PHONE) as page:
        for id in ("old_v1", "new_v1"):
            page.goto(f"/ui/models/{id}")
            cells = page.get_by_role("row", name="Requests").get_by_role("cell")
            assert sum(map(int, cells.all_inner_texts())) == 20
        page.get_by_role("heading", name="Canary on").get_by_role("link").click()
        expect(page.get_by_text(HTML)).to_be_visible()
        assert fits(page)
        page.once("dialog", lambda dialog: dialog.accept())
        button(page, "End the canary").click()
        expect(page.get_by_role("heading", name="Canary on")).to_have_count(0)
    assert arena.admin.alias("live").canary is None


def test_usage_is_shown_and_downloaded(arena, visit):
    with visit(arena.front.url, KEY, viewport=PHONE) as page:
        page.get_by_role("link", name="Usage").click()
        expect(page.get_by_role("definition").first).to_have_text("20")
        assert fits(page)
        with page.expect_download() as download:
            page.get_by_role("link", name="Download as CSV").click()
        with download.value.path().open(encoding="utf-8-sig") as file:
            assert sum(int(row["requests"]) for row in csv.DictReader(file)) == 20
