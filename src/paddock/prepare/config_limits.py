"""What in a config.json would make transformers or vLLM exhaust a machine, or fetch code."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from paddock.errors import CheckpointError

MAX_LAYERS = 4096  # or experts: each is built before any weight is read
MAX_LABELS = 65_536
MAX_WIDTH = 1 << 24
MAX_RANK = 4096

_LIMITS = (
    (re.compile(r"(n|num)_\w*(layers?|experts|blocks)"), MAX_LAYERS),
    (re.compile(r"num_labels"), MAX_LABELS),
    (re.compile(r"\w*_(size|dim|heads?)|n_embd|d_model"), MAX_WIDTH),
)


def check_config(config: Mapping[str, Any]) -> None:
    for key, value in _entries(config):
        for name, limit in _LIMITS:
            if isinstance(value, int | float) and value > limit and name.fullmatch(key):
                raise CheckpointError(
                    f"In config.json, {key[:80]} is past the limit of {limit:,}. "
                    "Check that file against the one that the model was trained with."
                )
        # An implementation such as `owner/name` is code on the Hub.
        if key == "transformers_weights" or ("_implementation" in key and "/" in str(value)):
            raise CheckpointError(
                f"In config.json, {key[:80]} names code or weights that are kept elsewhere, "
                "which Paddock does not load. Remove that key."
            )


def check_adapter_config(config: Mapping[str, Any]) -> None:
    by_module = config.get("rank_pattern")
    ranks = [config.get("r"), *(by_module.values() if isinstance(by_module, Mapping) else ())]
    if any(isinstance(rank, int | float) and rank > MAX_RANK for rank in ranks):
        raise CheckpointError(
            f"In adapter_config.json, a rank is past the limit of {MAX_RANK:,}. "
            "Use the file that was saved with the adapter."
        )


def _entries(section: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        yield key, value
        if isinstance(value, Mapping):
            yield from _entries(value)
