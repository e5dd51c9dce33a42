"""Times pages and routes over a large database. See docs/guides/operations.md."""

import argparse
import random
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from sqlalchemy import select
from sqlalchemy.orm import Session

from benchmarks.commands import say
from benchmarks.paddock_server import PaddockServer, start_paddock
from paddock.db.database import Database
from paddock.db.engines import parse_url
from paddock.db.tables import BattleRow, LogRow, StageRow, SubmissionRow, VoteRow

CHUNK = 20_000
DEVELOPERS = 500
FIELD = 200  # a submission plays those that came at about its time
IDLE_SECONDS = 60
PATHS = (
    *("/health", "/ready", "/metrics", "/v1/models", "/models/", "/models/summaries"),
    *("/models/summaries?search=copy-77", "/models/{id}", "/leaderboard", "/feedback/{id}"),
    *("/arena/battles", "/arena/battles?source=judge", "/arena/battles?arena=other"),
    *("/ui", "/ui?sort=name&page=9", "/ui/models", "/ui/models?status=inactive&page=9"),
    *("/ui/models/{id}", "/ui/battle", "/ui/chat"),
)


def copy_id(number: int) -> str:
    return f"copy-{number}_v1"


def fill(session: Session, submissions: int, deployed: int, battles: int) -> None:
    """Copies the one real submission, with its stages and its log. The newest stay deployed."""
    connection, rng = session.connection(), random.Random(0)
    (original,) = connection.execute(select(SubmissionRow.__table__)).mappings()
    copies = [
        dict(original)
        | {"id": copy_id(n), "search_text": copy_id(n), "owner": f"developer-{n % DEVELOPERS}"}
        | {"number": n + 2, "last_change": original["last_change"] + n + 1}
        | {"internal": False, "fingerprint": None, "pinned_by": None}
        | {"status": "deployed" if n >= submissions - deployed else "inactive"}
        for n in range(submissions)
    ]
    connection.execute(SubmissionRow.__table__.insert(), copies)
    for table in (StageRow.__table__, LogRow.__table__):
        for row in connection.execute(select(table)).mappings().all():
            values = {name: value for name, value in row.items() if name != "number"}
            connection.execute(
                table.insert(), [values | {"submission_id": c["id"]} for c in copies]
            )
    battle = {"conversation": {"memory": "A lighthouse keeper."}, "replies": ["Yes.", "No."]}
    vote = {"source": "people", "voter": "someone", "created": time.time(), "length_gap": 0}
    for start in range(0, battles, CHUNK):
        played, votes = [], []
        for number in range(start, min(start + CHUNK, battles)):
            newest = 1 + number * (submissions - 1) // battles
            other = rng.randrange(max(newest - FIELD, 0), newest)
            left, right = map(copy_id, rng.sample((newest, other), 2))
            id, sides = f"{number:09}", {"arena": "default", "left_id": left, "right_id": right}
            played.append(battle | sides | {"id": id})
            votes.append(vote | sides | {"battle_id": id, "winner": rng.choice(("left", "right"))})
        connection.execute(BattleRow.__table__.insert(), played)
        connection.execute(VoteRow.__table__.insert(), votes)


def measure(server: PaddockServer, ids: list[str], runs: int) -> None:
    front = psutil.Process(server.process.pid)

    def cost(work: Callable[[], object]) -> tuple[float, float]:
        began, cpu = time.perf_counter(), sum(front.cpu_times()[:2])
        work()
        return 1000 * (time.perf_counter() - began), 1000 * (sum(front.cpu_times()[:2]) - cpu)

    def show(name: str, work: Callable[[], object]) -> None:
        first, *rest = (cost(work) for _ in range(runs + 1))
        wall, cpu = median(each[0] for each in rest), sum(each[1] for each in rest) / runs
        print(f"{name:<42}{first[0]:>9.0f}{wall:>9.0f}{cpu:>9.0f}", flush=True)

    def battle() -> str:
        return str(server.post("/arena/battles", {"pair": ids})["battle_id"])

    print(f"{'Milliseconds':<42}{'first':>9}{'median':>9}{'CPU':>9}")
    for path in PATHS:
        show(path, lambda path=path: server.client.get(path.format(id=ids[0])).raise_for_status())
    _, idle = cost(lambda: time.sleep(IDLE_SECONDS))
    show("Deactivate and redeploy", lambda: _cycle(server, ids[0]))
    opened: list[str] = []
    show("A battle, with its two replies", lambda: opened.append(battle()))
    show("A vote", lambda: server.post(f"/arena/battles/{opened.pop()}/vote", {"winner": "tie"}))
    print(f"Idle: {idle / 1000 / IDLE_SECONDS:.2%} of a core")


def _cycle(server: PaddockServer, id: str) -> None:
    for action in ("deactivate", "redeploy"):
        server.post(f"/models/{id}/{action}", {})


def run(home: Path, options: argparse.Namespace) -> None:
    flags = (f"--home={home}", "--retirement=dry-run", "--kv-cache-mb=64")
    with start_paddock([options.model], 1, *flags):
        say(f"Storing {options.submissions:,} submissions and {options.battles:,} battles")
    with closing(Database(parse_url(None, home))) as db, db.writing() as session:
        fill(session, options.submissions, options.deployed, options.battles)
    began = time.perf_counter()
    with start_paddock([options.model], 1, *flags) as server:
        front = psutil.Process(server.process.pid)

        def since_start() -> str:
            cpu, mib = sum(front.cpu_times()[:2]), front.memory_info().rss >> 20
            return f"{time.perf_counter() - began:.1f} s ({cpu:.1f} s of CPU, {mib:,} MiB)"

        print(f"Ready after {since_start()}", flush=True)
        while not server.client.get("/models/" + copy_id(options.submissions - 2)).json()[
            "num_battles"
        ]:
            time.sleep(1)
        print(f"Ratings fitted after {since_start()}", flush=True)
        measure(server, [copy_id(options.submissions - n) for n in (1, 2)], options.runs)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("model", help="any small one, since only a battle asks it anything")
    parser.add_argument("--submissions", type=int, default=10_000)
    parser.add_argument("--deployed", type=int, default=1000)
    parser.add_argument("--battles", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with TemporaryDirectory() as home:
        run(Path(home), options)


if __name__ == "__main__":
    main()
