"""A soak of a real server: `python -m tests.soak --minutes 30`. Other flags go to the server.

Each round has mixed traffic, one submission and one killed replica, and ends with a reading of the
quiet server. Last, the server is killed, and the next must have all that the first acknowledged.
"""

import argparse
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from paddock import Client
from tests.soak import readings
from tests.soak.traffic import Traffic
from tests.support.checkpoints import make_checkpoint
from tests.support.processes import children
from tests.support.scripted_front import KEY, wait_until
from tests.support.server import running_server

FLAGS = (
    *("--no-evaluate", "--retirement", "off", "--threads", 1),
    *("--max-context", 1024, "--kv-cache-mb", 2),  # small, so that the cache is soon full
)
MODELS = 3
CLIENTS = 4
MIN_ROUNDS = 8


def soak(folder, seconds, rate, flags):
    """Returns what went wrong."""
    checkpoint, how = make_checkpoint(folder / "model"), {"home": folder / "home", "api_key": KEY}
    with running_server(None, *FLAGS, *flags, **how) as server:
        traffic, front = Traffic(server.url, checkpoint), psutil.Process(server.process.pid)
        traffic.add_model()
        (steady,) = _replicas(front)
        for _ in range(MODELS - 1):
            traffic.add_model()
        rounds, taken = max(MIN_ROUNDS, round(seconds / 60)), []
        began, cpu_before = time.monotonic(), readings.cpu_seconds(front)
        print("round", *readings.Reading._fields, flush=True)
        for number in range(1, rounds + 1):
            _play_round(traffic, front, steady, seconds / rounds, rate)
            _settle(traffic, front, how["home"])
            taken.append(readings.read(front, steady, how["home"], traffic.client.url))
            print(number, *(f"{value:.4g}" for value in taken[-1]), flush=True)
        elapsed = time.monotonic() - began
        share = (readings.cpu_seconds(front) - cpu_before) / elapsed
        for _ in range(3):  # so that the kill comes straight after an acknowledgement
            traffic.attempt(traffic.vote)
        server.process.kill()
        traffic.client.close()
        faults = [line for line in server.output().splitlines() if "unexpected failure" in line]
    with running_server(None, *FLAGS, *flags, **how) as server, Client(server.url, KEY) as client:
        faults += _losses(traffic, client)

    print(f"\n{elapsed / 60:.1f} minutes, with the server using {share:.0%} of a core")
    print(", ".join(f"{count:,} {name}" for name, count in sorted(traffic.counts.items())))
    for name, early, late in zip(readings.Reading._fields, *readings.levels(taken), strict=True):
        print(f"{name:<15}{early:>8.4g} in the second quarter, {late:>8.4g} in the last")
    return traffic.faults + faults + readings.growth_faults(taken)


def _play_round(traffic, front, steady, seconds, rate):
    end = time.monotonic() + seconds
    actions = (
        *(traffic.chat, traffic.character_chat, traffic.decide, traffic.vote, traffic.look),
        *(traffic.leave_a_stream, traffic.leave_before_the_answer),
    )

    def client():
        while time.monotonic() < end:
            time.sleep(random.uniform(0, 2 * CLIENTS / rate))
            traffic.attempt(random.choice(actions))

    def kill_a_replica():
        time.sleep(random.uniform(0, seconds * 0.8))
        with suppress(psutil.NoSuchProcess):
            random.choice([each for each in _replicas(front) if each != steady]).kill()
            traffic.counts["killed replicas"] += 1

    work = [*[client] * CLIENTS, kill_a_replica, lambda: traffic.attempt(traffic.submit)]
    with ThreadPoolExecutor(len(work)) as pool:
        for started in [pool.submit(each) for each in work]:
            started.result()


def _settle(traffic, front, home):
    """Every model answers again, and what requests and torn-down models held is free."""

    def is_quiet():
        time.sleep(0.5)
        return (
            all(map(traffic.answers, traffic.models))
            and len(_replicas(front)) == MODELS
            and len(list(home.glob("artifacts/[!.]*"))) <= MODELS
            and readings.held_by_requests(traffic.client.url) == 0
        )

    wait_until(is_quiet, patience=300)


def _losses(traffic, client):
    votes = {battle.battle_id: battle.winner for battle in client.battles()}
    statuses = {each.submission_id: each.status for each in client.submissions()}
    lost = (traffic.votes.items() - votes.items()) | (
        traffic.submissions.items() - statuses.items()
    )
    print(f"\nAcknowledged: {len(traffic.votes):,} votes, {len(traffic.submissions)} submissions")
    wait_until(lambda: client.leaderboard().num_votes == len(votes))
    return [f"{id} should be {state}, and was lost" for id, state in sorted(lost)]


def _replicas(front):
    return children("replica", of=front.pid)


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=float, default=4, help="the most actions a second")
    given, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        faults = soak(Path(folder), 60 * given.minutes, given.rate, flags)
    print("\n".join(f"FAULT: {fault}" for fault in faults) or "No fault was found.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
