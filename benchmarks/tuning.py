"""Finds a peer's fastest settings for a workload."""

import json
from collections.abc import Callable, Sequence

from benchmarks.commands import BenchmarkError, say
from benchmarks.peers.catalog import Knob, Settings

HOPELESS = 1.15  # times the best so far, which is beyond the noise


def first_settings(knobs: Sequence[Knob]) -> Settings:
    return _merge([knob[0] for knob in knobs])


def tune(knobs: Sequence[Knob], time_with: Callable[[Settings, float | None], float]) -> Settings:
    """Turn one knob at a time, keeping whatever is faster. Then the best two run again.

    `time_with` is also given the seconds after which a trial has lost, and may be ended.
    """
    best = [knob[0] for knob in knobs]
    trials: list[tuple[float, list[Settings]]] = []

    def attempt(choice: list[Settings]) -> None:
        settings = _merge(choice)
        try:
            seconds = time_with(settings, HOPELESS * trials[0][0] if trials else None)
        except BenchmarkError as error:
            if not trials:  # the peer is broken, not merely unable to do this
                raise
            say(f"  dropped  {json.dumps(settings)}: {str(error).splitlines()[-1]}")
        else:
            say(f"  {seconds:6.2f} s {json.dumps(settings)}")
            trials.append((seconds, choice))
            trials.sort(key=lambda trial: trial[0])

    attempt(best)
    for index, knob in enumerate(knobs):
        for alternative in knob[1:]:
            attempt([*best[:index], alternative, *best[index + 1 :]])
        best = trials[0][1]
    for _, finalist in trials[:2]:
        attempt(finalist)
    return _merge(trials[0][1])


def _merge(choice: Sequence[Settings]) -> Settings:
    return {name: value for part in choice for name, value in part.items()}
