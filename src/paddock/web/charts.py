"""What each plot shows."""

from collections.abc import Sequence

from paddock.spec.arena import LeaderboardRow
from paddock.spec.records import Latency, StressReport
from paddock.web.figures import seconds
from paddock.web.plots import Axis, Plot, Point, Series


def rating_axis(rows: Sequence[LeaderboardRow]) -> Axis:
    """A provisional rating's interval is very wide, so it may run off the axis."""
    rated = [row for row in rows if row.celo_rating is not None]
    firm = [row for row in rated if not row.provisional] or rated
    ends = [end for row in firm for end in (row.celo_ci_low, row.celo_ci_high)]
    values = [*ends, *(row.celo_rating for row in rated)]
    return Axis.covering("Rating", (v for v in values if v is not None), least_step=1)


def rating_against_latency(rows: Sequence[LeaderboardRow]) -> Plot | None:
    points = [
        Point(
            row.latency_p50,
            row.celo_rating,
            f"{row.display_name}: rating {row.celo_rating:.0f}, {seconds(row.latency_p50)}",
            doubtful=row.rank is None,
            interval=(row.celo_ci_low or row.celo_rating, row.celo_ci_high or row.celo_rating),
            label=str(row.rank or ""),
            link=f"/ui/models/{row.submission_id}",
        )
        for row in rows
        if row.celo_rating is not None and row.latency_p50 is not None
    ]
    if not points:
        return None
    x = Axis.covering("Median latency, seconds", [0, *(point.x for point in points)], margin=0.05)
    series = Series("Submissions", points, joined=False)
    return Plot("Rating against latency", x, rating_axis(rows), [series])


def profile_plots(latencies: Sequence[Latency]) -> list[Plot]:
    if not latencies:
        return []
    x = Axis.covering("Requests at once", [0, *(at.batch_size for at in latencies)], least_step=1)

    def series(name: str, field: str, unit: str) -> Series:
        points = []
        for at in latencies:
            value = getattr(at, field)
            note = ", disturbed by other work" * at.disturbed
            description = f"{name} with {at.batch_size} at once: {value:.3g} {unit}{note}"
            points.append(Point(at.batch_size, value, description, doubtful=at.disturbed))
        return Series(name, points)

    names = {"Median": "latency_p50", "Mean": "latency_mean", "p90": "latency_p90"}
    latency = [series(name, field, "s") for name, field in names.items()]
    throughput = [series("Throughput", "throughput", "requests a second")]
    return [
        Plot("Latency", x, _from_zero("Seconds", latency), latency),
        Plot("Throughput", x, _from_zero("Requests a second", throughput), throughput),
    ]


def stress_plots(report: StressReport | None) -> list[Plot]:
    if report is None or not report.percentiles:
        return []
    points = [
        Point(percentile, value, f"Percentile {percentile}: {seconds(value)}")
        for percentile, value in sorted(report.percentiles.items())
    ]
    series = [Series("Latency", points)]
    x = Axis.covering("Percentile", [0, 100])
    return [Plot("Stress check", x, _from_zero("Seconds", series), series)]


def _from_zero(title: str, series: Sequence[Series]) -> Axis:
    return Axis.covering(title, [0, *(point.y for each in series for point in each.points)])
