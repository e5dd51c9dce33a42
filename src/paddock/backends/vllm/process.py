"""One life of `vllm serve`: starting it, watching it and ending it."""

import re
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx2
import psutil
from prometheus_client.parser import text_string_to_metric_families

from paddock.errors import ConfigurationError, OutOfMemoryError, PaddockError, UnavailableError
from paddock.telemetry import get_logger, printable

_KEPT_LINES = 200
_EXCEPTION = re.compile(r"\b\w*(Error|Exception): .*|\berror: .*")
_OUT_OF_MEMORY = re.compile(r"out of memory|available KV cache|No available memory|Free memory on")

log = get_logger(__name__)


@dataclass(frozen=True)
class Timing:
    start_seconds: float = 570  # just inside what a runtime allows a replica
    poll_seconds: float = 0.5
    answer_seconds: float = 5
    stop_seconds: float = 10


@dataclass(frozen=True)
class Metrics:
    values: Mapping[str, float] = field(default_factory=dict)
    cache: Mapping[str, str] = field(default_factory=dict)  # vLLM's cache settings


class VllmProcess:
    """Making one blocks until it serves. `on_death` is called, on a thread, if it then ends.

    It stays in the replica's process group, so whatever ends the replica ends it too.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        socket: Path,
        timing: Timing,
        on_death: Callable[[], None],
    ) -> None:
        self.metrics = Metrics()
        self._socket, self._timing, self._on_death = socket, timing, on_death
        self._output: deque[str] = deque(maxlen=_KEPT_LINES)
        self._stopping = threading.Event()
        self._unwell_since: float | None = None
        self._family: set[psutil.Process] = set()
        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise ConfigurationError(f"Cannot run {command[0]}: {error.strerror}.") from error
        self._http = httpx2.Client(
            base_url="http://vllm",
            transport=httpx2.HTTPTransport(uds=str(socket)),
            timeout=timing.answer_seconds,
            trust_env=False,
        )
        self._relay = threading.Thread(target=self._relay_output, name="vllm output", daemon=True)
        self._watcher = threading.Thread(target=self._watch, name="vllm watch", daemon=True)
        self._relay.start()
        try:
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise
        self._watcher.start()

    @property
    def unwell_seconds(self) -> float:
        since = self._unwell_since
        return 0 if since is None else time.monotonic() - since

    def stop(self) -> None:
        self._stopping.set()
        self._note_family()
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(self._timing.stop_seconds)
        self._end_family()
        if self._watcher.is_alive():
            self._watcher.join()
        self._http.close()

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._timing.start_seconds
        while not self._probe():
            if self._process.poll() is not None:
                self._end_family()
                raise self._failure()
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"vLLM did not start within {self._timing.start_seconds:g} s. Its last output "
                    f"was: {self._output[-1] if self._output else 'nothing'}"
                )
            time.sleep(self._timing.poll_seconds)

    def _watch(self) -> None:
        while not self._stopping.wait(self._timing.poll_seconds):
            asked = time.monotonic()
            self._unwell_since = None if self._probe() else self._unwell_since or asked
            if self._process.poll() is not None and not self._stopping.is_set():
                self._end_family()
                log.error("vllm died", cause=self._failure().message)
                self._on_death()
                return

    def _probe(self) -> bool:
        self._note_family()
        if self._process.poll() is not None or not self._socket.exists():
            return False
        try:
            self._http.get("/health").raise_for_status()
            families = text_string_to_metric_families(self._http.get("/metrics").text)
            samples = [sample for family in families for sample in family.samples]
        except (httpx2.HTTPError, ValueError):
            return False
        cache = next((s.labels for s in samples if s.name == "vllm:cache_config_info"), {})
        self.metrics = Metrics({sample.name: sample.value for sample in samples}, cache)
        return True

    def _note_family(self) -> None:
        """Its workers hold the GPU, and cannot be found from it once it has died."""
        with suppress(psutil.Error):
            if self._process.poll() is None:
                self._family |= set(psutil.Process(self._process.pid).children(recursive=True))

    def _end_family(self) -> None:
        self._process.kill()
        self._process.wait()
        for process in list(self._family):
            with suppress(psutil.Error):
                process.kill()
        self._relay.join(self._timing.answer_seconds)

    def _relay_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while raw := output.readline(2**16):
                if line := printable(raw.decode(errors="replace").strip()[:600]):
                    self._output.append(line)
                    log.debug("vllm output", line=line)

    def _failure(self) -> PaddockError:
        lines = list(self._output)
        # The first exception is the cause. Those after it say only that the engine failed.
        causes = [match[0] for line in lines if (match := _EXCEPTION.search(line))]
        said = next(iter(causes or lines[-1:]), "nothing")
        if shortage := next(filter(_OUT_OF_MEMORY.search, causes), None):
            return OutOfMemoryError(
                "vLLM has too little GPU memory. Raise --gpu-memory-mb or --gpus, lower "
                f"--max-context, or use --quantization q4. It said: {shortage}"
            )
        return UnavailableError(
            f"vLLM ended with status {self._process.returncode}. It said: {said}"
        )
