"""`paddock cluster`: a running server's nodes, resources, unmet demand and replicas."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from paddock.cli.remote import AsJson, Url, connect, show

if TYPE_CHECKING:
    from paddock.spec.cluster import ClusterReport, ModelReplicas


def cluster(url: Url = None, as_json: AsJson = False) -> None:
    """Show the nodes, their use, what waits for room, and each model's replicas."""
    with connect(url) as client:
        report = client.cluster()
    show(report.model_dump_json(indent=2) if as_json else "\n".join(describe(report)))


def describe(report: "ClusterReport") -> Iterator[str]:
    from paddock.spec.cluster import describe_resources

    yield f"Runtime: {report.runtime}"
    yield from _table(
        ("NODE TYPE", "HEALTHY", "PENDING", "FAILED", "LIMIT", "EACH"),
        (
            (
                g.node_type,
                g.healthy,
                g.pending,
                g.failed,
                g.max_nodes,
                describe_resources(g.resources),
            )
            for g in report.nodes
        ),
    )
    yield from _table(
        ("RESOURCE", "USED", "TOTAL"),
        ((use.name, f"{use.used:.10g}", f"{use.total:.10g}") for use in report.resources),
    )
    yield from _table(
        ("WAITING", "EACH NEEDS"),
        ((demand.count, describe_resources(demand.resources)) for demand in report.demand),
    )
    yield from _table(("MODEL", "TARGET", "BOUNDS", "REPLICAS"), map(_model_row, report.models))


def _model_row(model: "ModelReplicas") -> tuple[object, ...]:
    states = Counter(replica.state for replica in model.replicas)
    replicas = ", ".join(f"{count} {state}" for state, count in states.items()) or "none"
    note = f" ({model.waiting_for})" if model.waiting_for else ""
    return model.name, model.target, f"{model.min_replicas}-{model.max_replicas}", replicas + note


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Nothing, if there are no rows."""
    from paddock.cli.columns import UNKNOWN, tabulate

    if cells := [[UNKNOWN if cell is None else str(cell) for cell in row] for row in rows]:
        yield ""
        yield from tabulate(header, cells, "<" * len(header)).splitlines()
