"""Drives the engine directly, without a thread or any text."""

import numpy as np

from paddock.artifacts.reader import Artifact
from paddock.engine import _kernels
from paddock.engine.architectures import build_graph
from paddock.engine.engine import Engine
from paddock.engine.jobs import Generation, Job
from paddock.engine.model import Model
from paddock.engine.scheduler import Sequence
from paddock.spec.sampling import Sampling
from paddock.spec.tokens import TokenDrawn, TokenRequest


def make_engine(folder, *, isa=None, threads=1, pages=64, step_tokens=240, vocabulary_size=None):
    artifact = Artifact(folder)
    graph = build_graph(artifact.config)
    executor = _kernels.Executor(isa or _kernels.instruction_sets()[0], threads)
    model = Model(
        graph, artifact.tensors, executor, pages=pages, step_tokens=step_tokens, max_context=2048
    )
    model.pool.pages.fill(0xFF)  # NaN, which must never be read
    return Engine(model, vocabulary_size or graph.config.vocab_size)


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
    p, q = log_softmax(original), log_softmax(other)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())
