"""The limits page gives the code's own figures, and each limit refuses as the page says."""

import json
import os
import re

import pytest

from paddock import Client
from paddock.errors import PaddockError
from tests.backends.scripted import scripted
from tests.limits.cases import CASES, CONTEXT, File, Request, ShownBy
from tests.limits.page import ROWS
from tests.support.scripted_front import KEY, scripted_front


def of_kind(kind):
    return [what for what, case in CASES.items() if isinstance(case, kind)]


def names(limit, message):
    return str(limit) in message.replace(",", "") or f"{limit / 2**20:g} MiB" in message


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    """Its models have a real tokenizer, template and grammar compiler."""
    backend, _ = scripted(tmp_path_factory.mktemp("model"), context=CONTEXT)
    with scripted_front() as front, Client(front.url, KEY) as client:
        formatter = {"user_template": "a" * 1000 + "{message}"}
        client.wait(client.submit("wordy", formatter=formatter))
        front.service.call = backend.call
        yield front
        front.call(backend.close())


def test_the_page_has_each_limit_at_the_codes_figure():
    def figures(case):
        if isinstance(case, ShownBy):
            return case.figures
        return () if case.limit is None else (case.limit, *getattr(case, "also", ()))

    stated = {what: row.amounts for what, row in ROWS.items()}
    assert stated == {what: figures(case) for what, case in CASES.items()}


@pytest.mark.parametrize("what", of_kind(Request))
def test_a_request_past_it_is_refused(front, what):
    limit = CASES[what].limit or CONTEXT
    path, body = CASES[what].make(limit + 1)
    content = body if body is None or isinstance(body, bytes) else json.dumps(body)
    response = front.http.request("GET" if body is None else "POST", path, content=content)
    status, code = re.fullmatch(r"(\d+)(?: `(\w+)`)?", ROWS[what].refusal).groups("invalid_request")
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (int(status), code)
    assert names(limit, error["message"])


@pytest.mark.parametrize("what", of_kind(File))
def test_a_file_past_it_is_refused(tmp_path, what):
    case = CASES[what]
    content, path = case.make(case.limit + 1), tmp_path / case.name
    path.write_text(content if isinstance(content, str) else "")
    if isinstance(content, int):
        os.truncate(path, content)  # which takes no disk
    with pytest.raises(PaddockError) as refusal:
        case.read(path)
    assert names(case.limit, refusal.value.message.replace(str(tmp_path), ""))


def test_the_tests_that_show_the_others_exist(pytestconfig):
    sources = (path.read_text() for path in (pytestconfig.rootpath / "tests").rglob("test_*.py"))
    defined = {name for source in sources for name in re.findall(r"def (test_\w+)", source)}
    assert {CASES[what].test for what in of_kind(ShownBy)} <= defined
