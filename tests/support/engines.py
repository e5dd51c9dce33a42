"""Drives the engine directly, without a thread or any text."""

from dataclasses import replace

import numpy as np

from paddock.artifacts.reader import Artifact
from paddock.engine import _kernels
from paddock.engine.architectures import build_graph
from paddock.engine.cache.budget import CacheSizes
from paddock.engine.cache.cache import Cache
from paddock.engine.cpu.cache_memory import slot_bytes
from paddock.engine.cpu.executor import CpuExecutor
from paddock.engine.engine import Engine
from paddock.engine.jobs import Generation, Job
from paddock.engine.scheduler import Scheduler
from paddock.engine.sequence import Sequence
from paddock.spec.sampling import Sampling
from paddock.spec.tokens import TokenDrawn, TokenRequest

CONTEXT = 2048
LOGIT_TOLERANCE = 0.01  # logits reach about 5, and the KV cache keeps 13 bits


def make_engine(
    folder, *, isa=None, threads=1, pages=64, states=None, step_tokens=240, vocabulary_size=None
):
    artifact = Artifact(folder)
    graph = build_graph(artifact.config)
    shape = CacheSizes(graph, CONTEXT, step_tokens, slot_bytes).shape(pages)
    if states and shape.states:
        shape = replace(shape, states=states)
    threads = _kernels.Threads(isa or _kernels.instruction_sets()[0], threads)
    executor = CpuExecutor(
        graph, artifact.tensors, threads, shape, step_tokens=step_tokens, max_context=CONTEXT
    )
    for pool in executor.memory.pools.values():
        pool.fill(0xFF)  # NaN, which must never be read
    scheduler = Scheduler(Cache(shape, _kernels.PAGE_TOKENS, step_tokens), graph.longest_short_text)
    return Engine(executor, scheduler, vocabulary_size or graph.vocabulary_size)


def in_use(engine):
    return sum(pool.in_use for pool in engine.cache.pools.values())


def run(engine, *jobs):
    for job in jobs:
        engine.add(job)
    while not engine.is_idle:
        engine.step()
    return jobs


class Logits(Job):
    """Collects the logits of a text from position `first` on."""

    def __init__(self, tokens, first=0):
        super().__init__()
        self.longest = len(tokens)
        self.sequence = Sequence([int(token) for token in tokens], first)

    def start(self):
        return [self.sequence]

    def read(self, sequence, logits):
        self.results.extend(logits.copy())
        return ()


def engine_logits(engine, tokens):
    (job,) = run(engine, Logits(tokens))
    assert job.error is None
    return np.stack(job.results)


def generation(prompt, max_tokens, *, sampling=None, **options):
    return Generation(TokenRequest(prompt, max_tokens, sampling or Sampling(seed=7), **options))


def drawn(job):
    """Each candidate's tokens."""
    assert job.error is None
    events = [event for event in job.results if isinstance(event, TokenDrawn)]
    candidates = sorted({event.candidate for event in events})
    return [[event.token for event in events if event.candidate == each] for each in candidates]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def mean_kl(original, other):
    """Row by row, since a real vocabulary would make each temporary hundreds of megabytes."""
    rows = zip(map(log_softmax, original), map(log_softmax, other), strict=True)
    return float(np.mean([(np.exp(p) * (p - q)).sum(axis=-1) for p, q in rows]))
