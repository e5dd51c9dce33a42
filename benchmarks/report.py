"""The results as Markdown, which reads well in a terminal too."""

import json
from collections.abc import Sequence

from benchmarks.limits import Peak
from benchmarks.paddock_server import NAME as PADDOCK
from benchmarks.peers.catalog import PEERS
from benchmarks.results import Results, Timing
from benchmarks.workloads import ONE_CANDIDATE

_HEADER = ("Workload", "Engine", "Median", "Range", "Speed against best peer", "Limit", "Of limit")


def render(results: Results) -> str:
    timings = results.timings
    lines = [
        f"{results.model} on {results.cpu}, {results.threads} threads; "
        f"Paddock uses {results.instruction_set}. Runs of each: {len(timings[0].seconds)}.",
        *(_peak(workload, peak) for workload, peak in results.peaks.items()),
        "",
        *table([_HEADER, *(_row(timing, timings) for timing in timings)]),
    ]
    ours = {timing.workload: timing.median for timing in timings if timing.engine == PADDOCK}
    if ONE_CANDIDATE.name in ours:
        ratio = ours["reply"] / ours[ONE_CANDIDATE.name]
        lines += ["", f"In Paddock, eight candidates take {ratio:.2f} times as long as one."]
    if peers := [timing for timing in timings if timing.engine in PEERS]:
        lines += ["", f"The peers' settings ({'tuned' if results.tuned else 'NOT tuned'}):", ""]
        lines += [f"- {t.engine}, {t.workload}: `{json.dumps(t.settings)}`" for t in peers]
    return "\n".join(lines)


def _peak(workload: str, peak: Peak) -> str:
    return (
        f"Peak beside {workload}: {peak.int8_rate / 1e9:.0f} G int8 ({peak.int8_instruction}) and "
        f"{peak.half_rate / 1e9:.0f} G 16-bit ({peak.half_instruction}) multiply-adds a second; "
        f"{peak.read_rate / 1e9:.1f} GB/s read."
    )


def _row(timing: Timing, timings: Sequence[Timing]) -> Sequence[str]:
    peers = [t.median for t in timings if t.workload == timing.workload and t.engine in PEERS]
    return (
        timing.workload,
        timing.engine,
        f"{timing.median:.2f} s",
        f"{min(timing.seconds):.2f} to {max(timing.seconds):.2f}",
        f"{min(peers) / timing.median:.2f}x" if peers else "",
        f"{timing.limit_seconds:.2f} s",
        f"{timing.limit_seconds / timing.median:.0%}",
    )


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * width for width in widths]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in (rows[0], rule, *rows[1:])]
