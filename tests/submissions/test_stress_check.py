import pytest

from paddock.errors import NumericalError, StressCheckError
from paddock.spec.character import Formatter, GenerationParams, Recipe
from paddock.spec.submission import Submission
from paddock.submissions import stress_check as workload
from paddock.submissions.stress_check import Timing, Workload, report_of, require_pass, stress_check
from tests.support.scripted_backend import ScriptedBackend, make_status

RECIPE = Recipe(formatter=Formatter(), generation_params=GenerationParams(top_k=7)).fitted(2048)


async def check(backend, requests, on_done=lambda _: None):
    async def report(progress):
        on_done(progress.done)

    return await stress_check(Workload(backend, None, RECIPE), requests, report)


@pytest.mark.anyio
async def test_requests_are_full_size_distinct_and_under_the_recipe():
    backend, seen = ScriptedBackend(), []
    require_pass(await check(backend, 5, seen.append), None)
    assert len({request.prompt.conversation.memory[:64] for request in backend.requests}) == 5
    for request in backend.requests:
        prompt = request.prompt
        assert len(prompt.conversation.memory.split()) == prompt.max_input_tokens == 1024
        assert (request.candidates, request.max_tokens, request.sampling.top_k) == (8, 64, 7)
        assert (request.ignore_eos, request.stop, prompt.formatter) == (True, (), Formatter())
    assert seen == [0, 1, 2, 3, 4, 5]


@pytest.mark.anyio
async def test_one_failure_fails_the_check_and_is_named():
    backend = ScriptedBackend()
    backend.failures = [None, NumericalError("Logits are NaN.")]
    report = await check(backend, 3)
    assert report.mean > 0
    with pytest.raises(StressCheckError, match=r"1 of 3 .* Logits are NaN"):
        require_pass(report, None)


@pytest.mark.anyio
async def test_a_request_past_the_time_limit_is_cancelled_and_not_measured(monkeypatch):
    monkeypatch.setattr(workload, "REQUEST_SECONDS", 0.01)
    backend = ScriptedBackend()
    backend.go_on.clear()
    report = await check(backend, 5)
    assert len(backend.requests) == report.requests == 1
    assert "No answer" in report.failures[0]
    assert (report.mean, report.percentiles, backend.active) == (None, None, 0)


def test_percentiles_interpolate_linearly_and_the_90th_meets_the_limit():
    report = report_of(GenerationParams(), [Timing(s, 9) for s in (11, 1, 2, 4, 3)], [])
    assert report.mean == pytest.approx(4.2)
    assert list(report.percentiles) == [5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99]
    picked = [report.percentiles[rank] for rank in (5, 50, 90, 99)]
    assert picked == pytest.approx([1.2, 3.0, 8.2, 10.72])
    assert workload.summary(report)[1].endswith("mean 4.20, p50 3.00, p90 8.20, p99 10.72")
    require_pass(report, 8.3)
    with pytest.raises(StressCheckError, match=r"8\.2 s.*--max-latency is 8 s"):
        require_pass(report, 8)


@pytest.mark.parametrize(
    ("context", "cache", "given", "limits"),
    [
        (4096, 4096, {}, (1024, 64)),
        (256, 4096, {}, (192, 64)),
        (4096, 128, {}, (64, 64)),
        (4096, 128, {"max_input_tokens": 2048}, (2048, 64)),
    ],
)
def test_only_unset_limits_shrink_to_fit(context, cache, given, limits):
    info = make_status(max_context=context, pages=cache // 64).info
    params = Submission(model_repo="a/b", generation_params=given).fitted_to(info).generation_params
    assert (params.max_input_tokens, params.max_output_tokens) == limits
