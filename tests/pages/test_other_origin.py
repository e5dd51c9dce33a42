"""An app's own page, on another origin, in a real browser."""

import pytest

from tests.support.scripted_front import KEY, scripted_front

pytestmark = pytest.mark.programs

CHAT = """async ([url, key]) => {
  const response = await fetch(url + "/v1/chat/completions", {
    method: "POST",
    headers: { authorization: "Bearer " + key, "content-type": "application/json" },
    body: JSON.stringify({ messages: [{ role: "user", content: "Hi" }], stream: true }),
  }).catch(() => null);
  return response && [response.headers.has("x-request-id"), await response.text()];
}"""


def test_it_chats_only_once_its_origin_is_allowed(browser, front):
    with (
        browser.new_context() as context,
        scripted_front(settings={"cors_origin": front.url}) as open_to_it,
    ):
        page = context.new_page()
        page.goto(f"{front.url}/health")  # any document will do, and this one has no policy
        has_id, events = page.evaluate(CHAT, [open_to_it.url, KEY])
        assert has_id
        assert '"content":" there"' in events
        page.goto(f"{open_to_it.url}/health")
        assert page.evaluate(CHAT, [front.url, KEY]) is None
