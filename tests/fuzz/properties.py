"""Runs a property briefly for `make test`, and at length for `make verify`."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

chances = st.randoms(use_true_random=True)


def with_examples(quick, long):
    return pytest.mark.parametrize(
        "examples", [quick, pytest.param(long, marks=pytest.mark.verify)]
    )


def holds(examples, *strategies):
    """As a decorator, it runs the function there and then, on the same examples every time."""
    how = settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda check: how(given(*strategies)(check))()
