"""A peer's side of the pipe: a line of JSON for each job, and one for each answer."""

import json
import os
import sys
import time
from types import SimpleNamespace


def serve(load):
    """`load(setup)` returns a function that runs a job and gives each sequence's new tokens."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the libraries print goes to the log
    run = load(SimpleNamespace(**json.loads(sys.argv[1])))
    print("{}", file=answers)
    for line in sys.stdin:
        job = SimpleNamespace(**json.loads(line))
        start = time.perf_counter()
        sequences = run(job)
        seconds = time.perf_counter() - start
        print(json.dumps({"seconds": seconds, "sequences": sequences}), file=answers)
