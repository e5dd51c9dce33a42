"""The medians as an SVG bar chart that reads on a light or a dark page."""

from html import escape

from benchmarks.paddock_server import NAME as PADDOCK
from benchmarks.results import Results
from benchmarks.workloads import WORKLOADS

_ENGINES = {
    PADDOCK: ("Paddock", "#1f9d63"),
    "openvino": ("OpenVINO GenAI", "#7d8fa9"),
    "llama.cpp": ("llama.cpp", "#b3a58f"),
}
_WIDTH, _LEFT, _RIGHT, _ROW = 720, 190, 60, 18


def plot(results: Results) -> str:
    shown = [t for t in results.timings if t.engine in _ENGINES and t.workload in WORKLOADS]
    title = f"{results.model}, {results.threads} threads: median seconds, shorter is faster"
    parts, y = [f'<text x="0" y="14">{escape(title)}</text>'], 20
    for workload in dict.fromkeys(timing.workload for timing in shown):
        y += _ROW // 2
        parts.append(f'<text x="0" y="{y + 12}" font-weight="bold">{workload}</text>')
        for timing in (timing for timing in shown if timing.workload == workload):
            label, colour = _ENGINES[timing.engine]
            length = (_WIDTH - _LEFT - _RIGHT) * timing.median / max(t.median for t in shown)
            parts += [
                f'<text x="{_LEFT - 8}" y="{y + 12}" text-anchor="end">{label}</text>',
                f'<rect x="{_LEFT}" y="{y}" width="{length:.0f}" height="15" fill="{colour}"/>',
                f'<text x="{_LEFT + length + 6:.0f}" y="{y + 12}">{timing.median:.2f}</text>',
            ]
            y += _ROW
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 4}" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#768390">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
