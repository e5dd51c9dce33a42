"""Running a step ahead changes no answer. The CPU's kernels do the arithmetic here, for speed."""

import random

import numpy as np
import pytest
import torch

from paddock.engine.drafts.lookup import Lookup
from paddock.engine.drafts.small_model import SmallModel
from paddock.engine.drafts.speculator import Speculator
from paddock.engine.gpu.engine import OverlappingEngine
from paddock.engine.gpu.executor import start_outcome
from paddock.engine.scheduler import Scheduler
from paddock.errors import OutOfMemoryError
from paddock.spec.sampling import Sampling
from tests.support.checkpoints import VOCABULARY_SIZE
from tests.support.drafts import EvenIds, Seer, random_jobs
from tests.support.engines import CONTEXT, Logits, drawn, generation, in_use, make_engine, run

pytestmark = pytest.mark.slow


class CpuAsCard:
    def __init__(self, card, executor):
        self.copy, self._executor, self._card = executor.copy, executor, card
        self._drawn = card.zeros(1000, dtype=torch.int64)
        self.stand_ins = self.copied_rows = self.most_outputs = 0
        self.is_full = False

    def start(self, token_ids, segments, draws, vocabulary_size):
        self.stand_ins += sum(id < 0 for id in token_ids)
        ids = [id if id >= 0 else int(self._drawn[~id]) for id in token_ids]
        logits = self._card.tensor(self._executor.run(ids, segments)[:, :vocabulary_size])
        self.copied_rows += len(logits) - len(draws)
        self.most_outputs = max(self.most_outputs, len(logits))
        with self._card.in_use():
            if self.is_full:
                raise torch.OutOfMemoryError
            return start_outcome(self._card, logits, draws, self._drawn)


def overlapping(card, artifact, *, outputs=None, longest_short_text=None, **options):
    plain = make_engine(artifact, **options)
    scheduler = Scheduler(plain.cache, longest_short_text, outputs)
    return OverlappingEngine(CpuAsCard(card, plain.executor), scheduler, VOCABULARY_SIZE)


def make_jobs(seed):
    chance, prompts = random.Random(seed), [list(range(100, 240))]
    for _ in range(8):
        prompt = chance.choice(prompts)[: chance.choice([0, 63, 64, 140])]
        prompts.append(prompt + chance.choices(range(VOCABULARY_SIZE), k=chance.choice([1, 5, 30])))
        sampling = Sampling(seed=seed, top_k=20, frequency_penalty=chance.choice([0, 0, 0, 0.5]))
        yield generation(
            prompts[-1],
            chance.choice([1, 2, 3, 60]),
            sampling=sampling,
            candidates=chance.choice([1, 3]),
            stop_ids=frozenset(range(chance.choice([0, 30]))),
            new_constraint=chance.choice([None] * 7 + [EvenIds]),
        )
    yield generation(prompts[0], 2, score_prompt=True)


def events(job):
    assert job.error is None
    return job.results[0].scores, sorted(job.results[1:], key=lambda event: event.candidate)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", ["phi3", "qwen3_5_text"])
def test_answers_are_those_of_the_plain_engine_whatever_else_happens(
    card, artifact_of, family, seed
):
    artifact, chance = artifact_of(family), random.Random(seed)
    expected = [events(*run(make_engine(artifact), job)) for job in make_jobs(seed)]
    engine = overlapping(
        card,
        artifact,
        pages=[4, 6, 100][seed],
        states=6,
        step_tokens=[50, 7, 333][seed],
        outputs=9,
        longest_short_text=150 if family == "phi3" else None,
    )
    jobs = list(make_jobs(seed))
    for job in jobs:
        intruder = generation(list(range(100, 110)), 50)
        engine.add(intruder)
        engine.add(job)
        for _ in range(chance.choice([0, 2, 9])):
            engine.step()
        engine.cancel(intruder)
    run(engine)
    assert [events(job) for job in jobs] == expected
    assert engine.executor.stand_ins > 0
    assert engine.executor.most_outputs <= 9
    assert in_use(engine) == 0


@pytest.mark.parametrize("seed", range(6))
def test_no_draft_changes_what_the_card_draws(card, artifact_of, seed):
    artifact = artifact_of("gemma3_text")
    plain = run(overlapping(card, artifact), *random_jobs(seed))
    engine = overlapping(card, artifact, pages=[5, 100][seed % 2], outputs=20)
    engine.speculator = Speculator([Seer(plain, seed), Lookup()], measures=seed > 3)
    assert list(map(drawn, run(engine, *random_jobs(seed)))) == list(map(drawn, plain))
    assert in_use(engine) == 0
    (job,) = run(overlapping(card, artifact), generation([1, 2, 3], 40))
    engine.speculator = Speculator([Seer([job], seed)], measures=False)
    assert drawn(*run(engine, generation([1, 2, 3], 40))) == drawn(job)
    assert engine.speculator.kept > 10


def test_a_small_model_drafts_as_many_tokens_on_a_card_as_on_the_cpu(card, artifact_of):
    artifact = artifact_of("llama")

    def steps_with(small):
        engine = make_engine(artifact)
        engine.speculator = Speculator([SmallModel(small, CONTEXT)], measures=False)
        run(engine, generation([1, 2, 3], 40))
        return engine.steps

    assert steps_with(overlapping(card, artifact)) == steps_with(make_engine(artifact)) < 15


def test_a_reply_copies_one_row_of_logits_and_runs_ahead_from_then_on(card, artifact_of):
    engine = overlapping(card, artifact_of("llama"))
    run(engine, generation([1, 2, 3], 20, candidates=4, top_logprobs=2))
    assert (engine.executor.copied_rows, engine.executor.stand_ins) == (1, 4 * 18)


def test_a_reply_that_stops_leaves_a_true_state_for_its_next_turn(card, artifact_of):
    artifact, prompt = artifact_of("qwen3_5_text"), list(range(100, 130))
    reply = [token.id for token in drawn(*run(make_engine(artifact), generation(prompt, 6)))[0]]
    engine, turn = overlapping(card, artifact), [*prompt, *reply, 7]
    run(engine, generation(prompt, 50, stop_ids=frozenset(reply[-1:])))
    (cached,), (cold,) = (
        run(e, Logits(turn, len(turn) - 1)) for e in (engine, make_engine(artifact))
    )
    assert cached.sequence.cached_tokens == len(turn) - 1
    np.testing.assert_array_equal(cached.results, cold.results)


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_a_full_card_fails_the_step_with_503_and_the_next_request_is_right(
    card, artifact_of, steps
):
    artifact, prompt = artifact_of("qwen3_5_text"), list(range(100, 180))
    engine, failed = (
        overlapping(card, artifact, step_tokens=50),
        generation(prompt, 9, candidates=2),
    )
    engine.add(failed)
    for _ in range(steps):
        engine.step()
    engine.executor.is_full, told = True, []
    while not engine.is_idle:
        told += engine.step()
    assert isinstance(failed.error, OutOfMemoryError)
    assert (failed.error.status, failed in told, in_use(engine)) == (503, True, 0)
    engine.executor.is_full = False
    after, cold = (
        run(e, generation(prompt, 9, candidates=2)) for e in (engine, make_engine(artifact))
    )
    assert drawn(*after) == drawn(*cold)
