"""Running other programs, and saying how it goes."""

import shlex
import subprocess
import sys
from collections.abc import Mapping


class BenchmarkError(Exception):
    """The benchmark cannot go on, or its figures could not be trusted."""


def say(message: str) -> None:
    """Progress goes to standard error, which leaves standard output to the report."""
    print(message, file=sys.stderr, flush=True)


def run_command(*command: object, env: Mapping[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, env=env, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BenchmarkError(f"Cannot run {words[0]}: {error.strerror}. Install it.") from error
    if result.returncode:
        raise BenchmarkError(f"{shlex.join(words)} failed:\n{tail(result.stdout + result.stderr)}")
    return result.stdout


def tail(output: str) -> str:
    return "\n".join(output.splitlines()[-20:])
