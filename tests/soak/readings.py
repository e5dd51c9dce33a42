"""What a quiet server holds, and whether that grows."""

from statistics import median
from typing import NamedTuple

import httpx2
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.scripted_front import KEY

MIB = 1 << 20


class Reading(NamedTuple):
    front_mib: float
    replica_mib: float  # of the one that is never killed, with its template worker
    front_files: int
    replica_files: int
    processes: int
    store_mib: float
    metric_series: int


# From the second quarter of the run to the last. A pool of threads or connections fills slowly.
ALLOWED_GROWTH = Reading(8, 4, 6, 0, 0, 0.01, 40)


def read(front, replica, home, url):
    family = [replica, *replica.children(recursive=True)]
    files = (
        path for name in ("artifacts", "cache", "scratch") for path in home.glob(f"{name}/**/*")
    )
    return Reading(
        front_mib=_own_mib(front),
        replica_mib=sum(map(_own_mib, family)),
        front_files=front.num_fds(),
        replica_files=sum(each.num_fds() for each in family),
        processes=len(front.children(recursive=True)),
        store_mib=sum(path.stat().st_size for path in files if path.is_file()) / MIB,
        metric_series=len(_samples(url)),
    )


def held_by_requests(url):
    """KV pages and places in queues, which must all come back."""
    names = ("paddock_kv_pages_in_use", "paddock_queue_requests")
    return sum(sample.value for sample in _samples(url) if sample.name in names)


def levels(readings):
    """The medians of the second quarter and of the last. The first is for warming up."""
    quarter = len(readings) // 4
    parts = (readings[quarter : 2 * quarter], readings[-quarter:])
    return [Reading(*map(median, zip(*part, strict=True))) for part in parts]


def growth_faults(readings):
    columns = zip(Reading._fields, *levels(readings), ALLOWED_GROWTH, strict=True)
    return [
        f"{name} grew from {early:g} to {late:g}, by more than {allowed:g}"
        for name, early, late, allowed in columns
        if late - early > allowed
    ]


def cpu_seconds(front):
    """Those of children that have ended count too."""
    total = 0.0
    for process in (front, *front.children(recursive=True)):
        try:
            total += sum(process.cpu_times()[:4])
        except psutil.NoSuchProcess:
            continue
    return total


def _own_mib(process):
    """Without the pages of files, which the kernel may drop, and so hide a leak."""
    memory = process.memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / MIB


def _samples(url):
    headers = {"authorization": f"Bearer {KEY}"}
    reply = httpx2.get(
        f"{url}/metrics", headers=headers, timeout=300, trust_env=False, verify=False
    )
    families = text_string_to_metric_families(reply.raise_for_status().text)
    return [sample for family in families for sample in family.samples]
