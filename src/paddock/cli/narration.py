"""What `run` and `quantize` tell the person who started them."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from rich.console import Console

from paddock.cli.progress import ProgressDisplay, format_bytes
from paddock.fleet.deployment import Deployment
from paddock.jobs.home import Home
from paddock.jobs.prepare import PreparedModel
from paddock.jobs.stress_check import StressReport
from paddock.settings import Settings
from paddock.spec.deployment import ModelInfo
from paddock.spec.preparation import Progress
from paddock.telemetry import printable

_DEFAULT_URL = "http://127.0.0.1:8000"


class _Terminal(Console):
    """A closed pipe, or a log file on a full disk, is no reason to stop serving."""

    def on_broken_pipe(self) -> None:
        self.quiet = True

    def print(self, *objects: Any, **options: Any) -> None:
        with suppress(OSError):
            super().print(*objects, **options)


class StageNarrator:
    def __init__(self, *, stderr: bool = False) -> None:
        self._console = _Terminal(
            stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._display = ProgressDisplay(self._console)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._display.clear()

    def preparing(self, model: str) -> None:
        self._say(f"Preparing {model}", "bold")

    def progress(self, progress: Progress) -> None:
        self._display.update(progress)

    def prepared(self, model: PreparedModel) -> None:
        self._display.clear()
        fidelity = model.fidelity
        self._say(
            f"  artifact: {'reused' if model.reused else 'wrote'} {model.artifact} "
            f"({model.quantization}, {format_bytes(model.artifact_bytes)})"
        )
        self._say(
            f"  fidelity: mean KL {fidelity.mean_kl:.4f}, "
            f"top-1 agreement {fidelity.top1_agreement:.1%}, "
            f"perplexity ratio {fidelity.perplexity_ratio:.4f}, over {fidelity.tokens:,} tokens"
        )

    def deployed(self, name: str, info: ModelInfo) -> None:
        self._say(
            f"  deployed: {name} on {info.device}, context {info.max_context:,} tokens, "
            f"KV cache {info.kv_capacity_tokens:,} tokens"
        )
        for warning in info.warnings:
            self._say(f"  warning: {warning}", "yellow")

    def stress_checked(self, report: StressReport) -> None:
        self._display.clear()
        work = report.workload
        self._say(
            f"  stress check: {report.requests - len(report.failures)} passed, "
            f"{len(report.failures)} failed "
            f"({work.input_tokens:,} tokens in, {work.best_of} x {work.output_tokens} out)"
        )
        if report.mean is not None and report.percentiles is not None:
            ranks = ", ".join(f"p{rank} {value:.2f}" for rank, value in report.percentiles.items())
            self._say(f"  seconds a request: mean {report.mean:.2f}, {ranks}")

    def _say(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style)


class ServerNarrator(StageNarrator):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings

    def listening(self, url: str, home: Home) -> None:
        self._say(f"Listening on {url}")
        self._say(f"Home folder: {home.folder}")

    def ready(self, url: str, deployments: Sequence[Deployment]) -> None:
        url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        command = "paddock chat" + ("" if url == _DEFAULT_URL else f" --url {shlex.quote(url)}")
        if (key_file := self._settings.api_key_file) is not None:
            command = f'PADDOCK_API_KEY="$(cat {shlex.quote(str(key_file))})" {command}'
        models = ", ".join(deployment.model_repo for deployment in deployments)
        self._say(f"Ready: serving {models} at {url}", "bold green")
        self._say(f"  Chat from another terminal: {command}")
        self._say(f'  OpenAI clients: base_url="{url}/v1", model="default"')
        self._say("  Stop with Ctrl-C.")

    def draining(self, requests: int) -> None:
        self._display.clear()
        if requests:
            self._say(
                f"Stopping: waiting up to {self._settings.drain_seconds:g} s for {requests} "
                f"request{'s' * (requests > 1)}. A second Ctrl-C stops at once."
            )
        else:
            self._say("Stopping.")
