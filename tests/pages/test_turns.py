"""A stored turn, found and replayed in a real browser."""

import pytest

from tests.pages.driving import HTML, PHONE, button, expect
from tests.support.scripted_arena import scripted_arena
from tests.support.scripted_front import KEY

pytestmark = pytest.mark.programs


def test_a_turn_is_found_by_its_user_and_tried_on_another_model(visit):
    with scripted_arena("a", "b", store_turns=1) as arena:
        list(arena.admin.chat(HTML, model="a", user="ann", metadata={"note": HTML}))
        with visit(arena.front.url, KEY, viewport=PHONE) as page:
            page.goto("/ui/turns")
            page.get_by_label("User").fill("ann")
            button(page, "Find").click()
            page.wait_for_url("**/turns?*")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            page.locator(".entries a").click()
            expect(page.get_by_text(HTML, exact=True)).to_be_visible()
            page.get_by_label("Model", exact=True).select_option("b_v1")
            button(page, "Replay").click()
            expect(page.locator("#replayed")).to_have_text("I am b")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
