import pytest

from paddock.errors import ConfigurationError
from paddock.settings import load_settings, read_api_key
from tests.support.scripted_front import CHAT, KEY, scripted_front

APP = "https://app.example.com"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}


def test_no_origin_is_allowed_by_default(front):
    answer = front.http.options("/v1/messages", headers=PREFLIGHT | {"origin": APP})
    assert "access-control-allow-origin" not in answer.headers


@pytest.mark.parametrize("api_key", [KEY, None])
def test_an_allowed_origin_may_chat_and_read_errors_but_gets_no_cookies(api_key):
    settings = {"cors_origin": "HTTPS://App.example.com:443/"}
    with scripted_front(api_key=api_key, settings=settings) as front:
        own, other = {"origin": APP}, {"origin": f"{APP}.evil.test"}
        answers = [
            front.http.options("/v1/messages", headers=PREFLIGHT | own),
            front.http.post("/v1/chat/completions", json=CHAT, headers=own),
            front.http.post("/v1/chat/completions", json={}, headers=own),
            front.http.get("/keys", headers=own),
        ]
        assert [each.status_code for each in answers] == [200, 200, 400, 200 if api_key else 403]
        assert {each.headers["access-control-allow-origin"] for each in answers} == {APP}
        assert not any("access-control-allow-credentials" in each.headers for each in answers)
        assert "x-reply-id" in answers[1].headers["access-control-expose-headers"]
        refused = front.http.post("/v1/chat/completions", json=CHAT, headers=other)
        assert "access-control-allow-origin" not in refused.headers
        assert api_key or refused.status_code == 403


@pytest.mark.parametrize(
    ("origin", "why"), [("*", "without a key"), (f"{APP}/chat", "no path"), ("null", "looks like")]
)
def test_an_origin_that_is_unsafe_or_is_none_stops_the_start(origin, why):
    with pytest.raises(ConfigurationError, match=why):
        read_api_key(load_settings({"cors_origin": [origin]}))
