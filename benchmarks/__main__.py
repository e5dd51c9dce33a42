"""Times Paddock and its peers on the same work. See docs/performance.md."""

import argparse
import json
import platform
import re
import signal
import sys
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from benchmarks.bench import Bench, Tuning
from benchmarks.commands import BenchmarkError, run_command, say
from benchmarks.paddock_server import VARIANTS, Variant, start_paddock
from benchmarks.peers.catalog import PEERS
from benchmarks.plot import plot
from benchmarks.prompts import Prompts, load_text
from benchmarks.report import render
from benchmarks.results import Results
from benchmarks.workloads import WORKLOADS
from paddock.checkpoints.download import fetch
from paddock.checkpoints.layout import read_config
from paddock.engine._kernels import instruction_sets
from paddock.engine.machine import instruction_set, usable_cores
from paddock.errors import PaddockError
from paddock.text.codec import TextCodec


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    option = parser.add_argument
    engines, workloads = [*VARIANTS, *PEERS], list(WORKLOADS)
    if "avx2" not in instruction_sets():
        engines.remove("paddock-avx2")
    option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Hub id or a folder")
    option("--workloads", nargs="+", choices=workloads, default=workloads)
    option("--engines", nargs="+", choices=engines, default=engines)
    option("--baseline", metavar="PYTHON", help="also time the Paddock that this Python has")
    option("--runs", type=int, default=5, help="timed runs of each (default: 5)")
    option("--threads", type=int, default=usable_cores(), help="default: every usable core")
    option("--tune", choices=get_args(Tuning), default="once", help="the peers (default: once)")
    option("--text", type=Path, metavar="FILE", help="cut prompts from this, not built-in text")
    option("--json", type=Path, metavar="FILE", help="also write every run's time here")
    option("--plot", type=Path, metavar="FILE", help="also draw the medians here, as SVG")
    options = parser.parse_args()
    if min(options.runs, options.threads) < 1:
        parser.error("--runs and --threads must be at least 1")
    return options


def run(options: argparse.Namespace) -> Results:
    text = load_text(options.text)
    say(f"Fetching {options.model}")
    source = fetch(options.model, progress=lambda _: None)
    peers = [
        (peer, peer.convert(source)) for name, peer in PEERS.items() if name in options.engines
    ]
    results = Results(
        model=source.name,
        revision=source.revision,
        cpu=cpu_name(),
        instruction_set=instruction_set(),
        threads=options.threads,
        tuned=options.tune != "never",
    )

    def save() -> None:
        if options.plot:
            options.plot.write_text(plot(results))
        if options.json:
            options.json.write_text(json.dumps(asdict(results), indent=1) + "\n")

    save()  # now, so that a bad path does not cost a whole run
    with ExitStack() as stack:
        prompts = Prompts(stack.enter_context(closing(TextCodec.from_folder(source.folder))), text)
        variants = [variant for name, variant in VARIANTS.items() if name in options.engines]
        if options.baseline:
            variants.append(Variant("baseline", WORKLOADS, python=options.baseline))
        servers = []
        for variant in variants:
            say(f"Starting {variant.name}")
            starting = start_paddock([source.name], options.threads, variant=variant)
            servers.append(stack.enter_context(starting))
        config = read_config(source.folder)
        bench = Bench(servers, peers, config, prompts, options.runs, options.tune, results)
        for name in dict.fromkeys(options.workloads):
            bench.measure(WORKLOADS[name])
            save()
    return results


def cpu_name() -> str:
    if sys.platform == "darwin":
        return run_command("sysctl", "-n", "machdep.cpu.brand_string").strip()
    match = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engines are stopped
    try:
        print(render(run(parse_options())))
    except (BenchmarkError, PaddockError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
