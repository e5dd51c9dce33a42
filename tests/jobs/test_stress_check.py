import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddock.errors import NumericalError, StressCheckError
from paddock.jobs import stress_check as stage
from paddock.jobs.stress_check import StressReport, Workload, stress_check
from tests.support.scripted_backend import ScriptedBackend, make_status


@pytest.mark.anyio
async def test_requests_are_full_size_and_distinct():
    backend, seen = ScriptedBackend(), []
    report = await stress_check(backend, Workload(), 5, seen.append)
    report.raise_on_failure()
    assert len({request.prompt.token_ids[:16] for request in backend.requests}) == 5
    for request in backend.requests:
        shape = (len(request.prompt.token_ids), request.candidates, request.max_tokens)
        assert shape == (1024, 8, 64)
        assert (request.sampling.top_k, request.ignore_eos) == (40, True)
    assert [progress.done for progress in seen] == [0, 1, 2, 3, 4, 5]


@pytest.mark.anyio
async def test_one_failure_fails_the_check_and_is_named():
    backend = ScriptedBackend()
    backend.failures = [None, NumericalError("Logits are NaN.")]
    report = await stress_check(backend, Workload(), 3, print)
    assert report.mean > 0
    with pytest.raises(StressCheckError, match=r"1 of 3 .* Logits are NaN"):
        report.raise_on_failure()


@pytest.mark.anyio
async def test_a_request_past_the_time_limit_is_cancelled_and_not_measured(monkeypatch):
    monkeypatch.setattr(stage, "REQUEST_SECONDS", 0.01)
    backend = ScriptedBackend()
    backend.go_on.clear()
    report = await stress_check(backend, Workload(), 5, print)
    assert len(backend.requests) == report.requests == 1
    assert "No answer" in report.failures[0]
    assert (report.mean, report.percentiles, backend.active) == (None, None, 0)


def test_percentiles_interpolate_linearly():
    report = StressReport.of(Workload(), [11.0, 1.0, 2.0, 4.0, 3.0], [])
    assert report.mean == pytest.approx(4.2)
    assert list(report.percentiles) == [5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99]
    picked = [report.percentiles[rank] for rank in (5, 50, 90, 99)]
    assert picked == pytest.approx([1.2, 3.0, 8.2, 10.72])


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.integers(2, 3000), st.integers(1, 80), st.sampled_from([16, 64, 256]))
def test_the_workload_shrinks_to_fit(context, pages, page_tokens):
    status = make_status(max_context=context, pages=pages, page_tokens=page_tokens)
    work = Workload().shrunk_to_fit(status)
    assert min(work.input_tokens, work.output_tokens, work.best_of) >= 1
    assert work.input_tokens + work.output_tokens <= context
    shared, tail = divmod(work.input_tokens, page_tokens)
    assert shared + work.best_of * math.ceil((tail + work.output_tokens) / page_tokens) <= pages
