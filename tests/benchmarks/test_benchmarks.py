import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from benchmarks import timing
from benchmarks.commands import BenchmarkError
from benchmarks.limits import ModelCost, Peak, limit_seconds, measure_peak
from benchmarks.prompts import DISTINCT_TOKENS, Prompts, load_text
from benchmarks.report import render
from benchmarks.results import Results, Timing
from benchmarks.tuning import tune
from benchmarks.workloads import WORKLOADS, Job
from paddock.text.codec import TextCodec

SMOL_360M = {
    "model_type": "llama",
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "num_hidden_layers": 32,
    "vocab_size": 49152,
}
FREE = float("inf")


def peak(int8=FREE, half=FREE, read=FREE):
    return Peak(int8, "int8", half, "half", read)


def test_a_models_cost_matches_its_parameter_count():
    cost = ModelCost.from_config(SMOL_360M)
    norms = (2 * 32 + 1) * 960
    assert cost.layer_weights + cost.head_weights + norms == 361_821_120
    assert (cost.kv_bytes_per_token, cost.attention_per_pair) == (40_960, 61_440)


def test_a_step_is_charged_only_for_the_experts_that_it_uses():
    experts = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    cost, dense = ModelCost.from_config(SMOL_360M | experts), ModelCost.from_config(SMOL_360M)
    one_expert, routers = 32 * 3 * 960 * 2560, 32 * 8 * 960
    assert cost.products_per_token == dense.products_per_token + one_expert + routers
    assert cost.weights_read(1) == dense.weights_read(1) + one_expert + routers
    assert cost.weights_read(2) == cost.weights_read(1) + 1.5 * one_expert


@pytest.mark.parametrize(
    ("job", "products", "pairs", "read"),
    [
        # The prompt's step, then two steps of two candidates that share its three entries.
        (Job([[1, 2, 3]], 3, candidates=2), 310 + 220 + 220, 6 + 8 + 10, 113 + 115 + 117),
        # Two shared tokens count once, and each prompt's last attends to three.
        (Job([[1, 2, 3], [1, 2, 4]], 1, shared_tokens=2), 420, 3 + 3 + 3, 114),
    ],
)
def test_the_limit_counts_each_resource(job, products, pairs, read):
    cost = ModelCost(layer_weights=100, head_weights=10, attention_per_pair=1, kv_bytes_per_token=1)
    assert limit_seconds(job, cost, peak(int8=1)) == products
    assert limit_seconds(job, cost, peak(half=1)) == pairs
    assert limit_seconds(job, cost, peak(read=1)) == read
    assert limit_seconds(job, cost, peak(1, 1, 1)) == products + pairs


def test_the_report_compares_medians_with_the_fastest_peer():
    timings = [
        Timing("reply", "paddock", {}, [9.0, 4.0, 3.0], 3.0),
        Timing("reply", "openvino", {"batch_tokens": 256}, [10.0, 11.0, 6.0], 3.0),
        Timing("reply", "llama.cpp", {}, [20.0, 20.0, 20.0], 3.0),
        Timing("reply-1", "paddock", {}, [3.2, 3.2, 3.2], 2.4),
    ]
    peaks = {"reply": peak(1, 1, 1)}
    report = render(Results("model", "commit", "cpu", "avx2", 2, False, timings, peaks))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines()]
    assert ["reply", "paddock", "4.00 s", "3.00 to 9.00", "2.50x", "3.00 s", "75%"] in rows
    assert ["reply", "llama.cpp", "20.00 s", "20.00 to 20.00", "0.50x", "3.00 s", "15%"] in rows
    assert "1.25 times as long as one" in report
    assert "NOT tuned" in report


def test_tuning_keeps_each_gain_and_passes_over_refusals():
    limits = []

    def time_with(settings, patience):
        limits.append(patience)
        if settings["a"] == 0:
            raise BenchmarkError("unsupported")
        return settings["a"] + settings["b"]

    knobs = [[{"a": 2}, {"a": 0}, {"a": 1}, {"a": 3}], [{"b": 5}, {"b": 4}]]
    assert tune(knobs, time_with) == {"a": 1, "b": 4}
    assert limits[:4] == [None, *(pytest.approx(1.15 * best) for best in (7, 7, 6))]
    with pytest.raises(BenchmarkError):
        tune([[{"a": 0}, {"a": 1}]], time_with)


def test_an_engine_that_spins_is_noticed(monkeypatch):
    monkeypatch.setattr(timing, "IDLE_TRIES", 1)
    monkeypatch.setattr(timing, "IDLE_WINDOW_SECONDS", 1)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            with pytest.raises(BenchmarkError, match="spinner stays busy"):
                timing.wait_until_idle([SimpleNamespace(name="spinner", process=process)])
        finally:
            process.kill()


@pytest.mark.slow
def test_jobs_have_their_stated_sizes_and_never_start_alike(smol_checkpoint):
    with closing(TextCodec.from_folder(smol_checkpoint)) as codec:
        prompts = Prompts(codec, load_text(None))
        decide = prompts.job(WORKLOADS["decide"])
        crowds = [prompts.job(WORKLOADS["crowd"]) for _ in range(100)]
    assert (decide.shared_tokens, len(decide.prompts)) == (2048, 16)
    assert decide.prompt_tokens == pytest.approx(2048 + 16 * 40, abs=8)
    assert {job.prompt_tokens for job in crowds} == {2048}
    assert len({tuple(p[:DISTINCT_TOKENS]) for job in crowds for p in job.prompts}) == 800


@pytest.mark.slow
def test_the_peak_program_builds_and_runs():
    measured = measure_peak(threads=1)
    rates = (measured.int8_rate, measured.half_rate, measured.read_rate)
    assert all(0 < rate < 1e13 for rate in rates)  # more would mean a loop was optimised away
