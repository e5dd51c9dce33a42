"""Drives the GPU executor directly, as `engines` does the CPU's."""

import numpy as np
import pytest

from paddock.artifacts.reader import Artifact
from paddock.engine.architectures import build_graph
from paddock.engine.cache.budget import CacheSizes
from paddock.engine.cpu.cache_memory import slot_bytes
from paddock.engine.gpu.engine import start_engine
from paddock.engine.gpu.step import StepLimits
from paddock.engine.gpu.weights import Weights
from tests.support.engines import CONTEXT, LOGIT_TOLERANCE
from tests.support.families import FAMILIES


def families(*always):
    """The interpreter is slow, so the others wait for `make verify` or for a card."""
    return [
        pytest.param(name, marks=() if name in always else pytest.mark.verify) for name in FAMILIES
    ]


def make_gpu_engine(card, folder, *, pages=64, step_tokens=128, sequences=64):
    artifact = Artifact(folder)
    graph = build_graph(artifact.config)
    shape = CacheSizes(graph, CONTEXT, step_tokens, slot_bytes).shape(pages)
    weights, limits = (
        Weights.load(card, graph, artifact.tensors),
        StepLimits(step_tokens, min(sequences, step_tokens), CONTEXT),
    )
    engine = start_engine(card, graph, weights, shape, limits, graph.vocabulary_size)
    for stacks in engine.executor.memory.stacks.values():
        for stack in stacks:
            stack.fill_(1e30)  # as another text may have left it
    return engine


def assert_near(card, actual, expected):
    """A card's products take bfloat16, which now and then sends a token to another expert."""
    if not card.is_real:
        return np.testing.assert_allclose(actual, expected, atol=LOGIT_TOLERANCE)
    assert np.isfinite(actual).all()
    assert np.median(np.abs(np.subtract(actual, expected))) < 0.05
    return None
