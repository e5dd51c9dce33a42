"""The manual builds into a site, whose search works with nothing from other sites."""

import shutil
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.docs.manual import ROOT
from tests.pages.conftest import browser  # noqa: F401 (a fixture)

pytestmark = pytest.mark.verify


def build(folder):
    command = [sys.executable, "-m", "zensical", "build", "--clean"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "mkdocs.yml", tmp_path)
    return tmp_path


@pytest.fixture
def url(copy):
    built = build(copy)
    assert built.returncode == 0, built.stdout + built.stderr
    files = partial(SimpleHTTPRequestHandler, directory=copy / "build/manual")
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_a_search_leads_to_its_page_and_asks_no_other_site(url, browser):  # noqa: F811
    asked = []
    with browser.new_context() as context:
        context.on("request", lambda request: asked.append(request.url))
        page = context.new_page()
        page.goto(url, wait_until="networkidle")
        page.keyboard.press("Control+k")
        page.locator("input:focus").fill("Idempotency-Key")
        page.locator("a[href*='guides/submissions/'][href*='#fields']").click()
        page.wait_for_url("**/guides/submissions/**")
        assert page.title() == "Submitting models - Paddock"
    assert [each for each in asked if not each.startswith(url)] == []


def test_a_link_to_a_missing_heading_fails_the_build(copy):
    with (copy / "docs/index.md").open("a") as page:
        page.write("\n[Nowhere](tutorial.md#nowhere)\n")
    built = build(copy)
    assert built.returncode != 0
    assert "index.md" in built.stdout + built.stderr
