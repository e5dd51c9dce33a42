import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from paddock.compare.gate import Terms
from paddock.compare.report import write_report
from tests.support.comparisons import run
from tests.support.judges import Talker

pytestmark = pytest.mark.programs

MARKUP = "rude </p></style><script>alert(1)</script><img src=x> {{ 7 * 7 }} &lt;"


@pytest.mark.parametrize("gate", [Terms(), None])
def test_the_report_stands_alone_and_shows_the_worst_first_as_text(browser, tmp_path, gate):
    new = Talker(lambda r: MARKUP if (r.sampling.seed, r.max_tokens) == (5, 256) else "kind", 1)
    old = Talker(lambda r: "rude" if (r.sampling.seed or 0) % 2 == 0 else "fine", 1.2)
    with ThreadPoolExecutor() as thread:  # Playwright holds this one's event loop
        comparing = run(tmp_path, {"new": new, "old": old}, gate=gate)
        write_report(thread.submit(asyncio.run, comparing).result(), tmp_path / "report.html")
    with browser.new_context(viewport={"width": 390, "height": 800}) as context:
        page, fetched, address = context.new_page(), [], (tmp_path / "report.html").as_uri()
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address)
        verdict = "new is no worse than old" if gate else "new is the best"
        assert page.locator("h1").inner_text().startswith(verdict)
        assert page.locator("article .reply p").first.inner_text() == MARKUP
        assert (page.locator("script, img").count(), fetched) == (0, [address])
        assert page.locator("figure svg[role=group]").count() == (3 if gate else 2)
        assert page.get_by_text("an AUC of 1.00 and an agreement of 100% on the 32").is_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 390
